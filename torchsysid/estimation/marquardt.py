"""Bounded Levenberg-Marquardt, from many starts side by side.

The curvature is Gauss-Newton's for least squares and Fisher's information for a likelihood.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from torchsysid.estimation.damping import Stepper
from torchsysid.estimation.surface import Surface

LEAST_DAMPING = 1e-13


class Descent(NamedTuple):
    """Where each start ended. ``converged`` is false for one that failed, ran out of steps or was given up."""

    points: np.ndarray
    losses: np.ndarray
    converged: np.ndarray

    def take(self, index: np.ndarray) -> Descent:
        return Descent(*(part[index] for part in self))

    def best(self, count: int) -> Descent:
        return self.take(np.argsort(self.losses, kind="stable")[:count])

    @staticmethod
    def joined(parts: list[Descent]) -> Descent:
        return Descent(*(np.concatenate(columns) for columns in zip(*parts, strict=True)))


@np.errstate(all="ignore")
def descend(
    surface: Surface,
    starts: np.ndarray,
    *,
    jobs: np.ndarray | None = None,
    held: np.ndarray | None = None,
    tied: bool = False,
    iterations: int = 500,
    tolerance: float | None = None,
    race: bool = False,
    damping: float = 1e-2,
) -> Descent:
    """Minimise from each of the ``[K, J, local entries]`` starts.

    Args:
        jobs: ``[K, J]``, if the starts are on different jobs.
        held: a mask, broadcast to ``[K, J, D]``, of the free entries that must not move.
        tied: move the experiments' own entries as one.
        tolerance: stop when a step promises less than this share of the loss (for a likelihood, this much
            for each measurement). By default as little as the solver can resolve.
        race: give up starts that, at their pace, cannot reach the best one.
    """
    rtol, size = surface.objective.settings.rtol, surface.objective.free.directions
    own = surface.objective.free.own & (not tied and starts.shape[1] > 1)
    stepper = Stepper(surface, own)
    count, energy = (
        np.broadcast_to(part[surface.jobs if jobs is None else jobs].sum(axis=-1), len(starts))
        for part in surface.sizes
    )
    held = np.broadcast_to(False if held is None else held, (*starts.shape[:2], size))

    points = starts.copy()
    losses, gradient, curvature = surface.expansions(points, jobs)
    dampings, growth = np.full(len(points), damping), np.full(len(points), 2.0)
    blocked = np.zeros(gradient.shape)  # how many steps in a row a bound was in the way
    pace, unsure = np.full(len(points), np.inf), np.zeros(len(points))
    converged, live = np.zeros(len(points), dtype=bool), np.flatnonzero(np.isfinite(losses))
    for iteration in range(iterations):
        loss = losses[live]
        if surface.likelihood:
            scale, noise = count[live], 10 * rtol * count[live]
        else:
            scale, noise = loss + rtol * energy[live], rtol * np.sqrt(loss * energy[live])
        small = (1e-3 * rtol if tolerance is None else tolerance) * scale
        trials, promised, in_the_way = stepper(
            points[live], gradient[live], curvature[live], dampings[live], held[live], blocked[live]
        )

        # A small promise ends a start only if damping is not its cause, or if longer steps have just failed.
        done = (np.abs(promised) <= small) & ((dampings[live] <= 1e-7) | (growth[live] > 2)) | (
            unsure[live] > 8
        )
        done |= dampings[live] > 1e14
        # Along a flat, curved valley the steps can go on gaining next to nothing.
        done |= (iteration > 50) & (np.abs(pace[live]) < 100 * small)
        converged[live[done]] = True
        if race and iteration > 5:
            done |= loss - losses.min() > 40 * np.abs(pace[live]) + 100 * small
        if done.any():
            live, loss, noise, small, trials, promised, in_the_way = (
                part[~done] for part in (live, loss, noise, small, trials, promised, in_the_way)
            )
        if not len(live):
            break

        new = surface.expansions(trials, None if jobs is None else jobs[live])
        gained = loss - new[0]
        # Below the solver's noise the gradient is a better guide than the loss.
        blind = (promised > 0) & (promised < noise) & (np.abs(gained) < noise) & (tolerance is None)
        good = (gained > 0) | blind
        quality = np.where(blind, 1.0, gained / promised)
        eased = np.where(
            np.abs(promised) <= small, 1e-4, np.maximum(0.1, 1 - (2 * np.clip(quality, 0, 1) - 1) ** 3)
        )
        dampings[live] = np.maximum(dampings[live] * np.where(good, eased, 2 * growth[live]), LEAST_DAMPING)
        growth[live] = np.where(good, 2.0, 2 * growth[live])
        unsure[live] += blind
        moved = live[good]
        pace[moved] = np.where(np.isinf(pace[moved]), gained[good], 0.4 * pace[moved] + 0.6 * gained[good])
        points[moved], blocked[moved] = trials[good], (blocked[moved] + 1) * in_the_way[good]
        losses[moved], gradient[moved], curvature[moved] = (part[good] for part in new)
    return Descent(points, losses, converged)
