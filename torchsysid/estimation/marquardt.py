"""Bounded Levenberg-Marquardt, from many starts side by side.

The curvature is Gauss-Newton's for least squares and Fisher's information for a likelihood. Parameters that
belong to one experiment are eliminated job by job, so a step costs in proportion to the experiments.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from torchsysid.core.box import VAST
from torchsysid.estimation.surface import Surface

LEAST_DAMPING = 1e-13
#: The longest step of an entry on the log scale.
LOG_REACH = 2.5
#: A step stops this share of its way short of a bound, until that bound has been in the way a few times.
SHORT_OF_BOUND = 0.1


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
    stepper = _Stepper(surface, own)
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


class _Stepper:
    """Makes damped steps inside the bounds, in the logarithm of the entries that are on that scale."""

    def __init__(self, surface: Surface, own: np.ndarray) -> None:
        self.lower, self.upper, self.log, self.width = surface.limits
        self.low, self.high = (np.where(self.log, np.log(end), end) for end in (self.lower, self.upper))
        self.own, self.shared = np.flatnonzero(own), np.flatnonzero(~own)
        self.small = np.where(self.width > VAST, 1.0, 0.01 * self.width)
        self.identity = np.eye(len(own))

    def __call__(
        self,
        points: np.ndarray,
        gradient: np.ndarray,
        curvature: np.ndarray,
        damping: np.ndarray,
        held: np.ndarray,
        blocked: np.ndarray,
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The trial points, the fall in the loss that each promises, and where a bound was in the way."""
        size = len(self.identity)
        if not len(self.own) and gradient.shape[1] > 1:
            gradient, curvature = gradient.sum(axis=1, keepdims=True), curvature.sum(axis=1, keepdims=True)
        values, held, blocked = (part[:, : gradient.shape[1], :size] for part in (points, held, blocked))
        z = np.where(self.log, np.log(values), values)

        # In these units a move of 1 is large for any entry, and the curvature is at most 1.
        unit = np.where(self.log, 1.0, np.minimum(self.width, np.abs(values) + self.small))
        stretch = np.where(self.log, values, 1.0) * unit
        gradient, curvature = gradient * stretch, curvature * stretch[..., None] * stretch[..., None, :]
        diagonal, pull = self._summed(curvature.diagonal(axis1=2, axis2=3)), self._summed(gradient)
        held = held | ((values <= self.lower) & (pull > 0)) | ((values >= self.upper) & (pull < 0))
        typical = np.median(np.where(held, 0.0, diagonal), axis=2, keepdims=True).mean(axis=1, keepdims=True)
        stiffness = (
            damping[:, None, None] * (diagonal + typical + 1e-10 * diagonal.max(axis=(1, 2), keepdims=True))
            + 1e-300
        )

        keep = np.where(blocked < 2, 1 - SHORT_OF_BOUND, 1.0)
        room_below, room_above = keep * (self.low - z), keep * (self.high - z)
        least = np.where(self.log, np.maximum(room_below, -LOG_REACH), room_below) / unit
        most = np.where(self.log, np.minimum(room_above, LOG_REACH), room_above) / unit
        step = np.zeros_like(gradient)
        for _ in range(
            3
        ):  # an entry that would leave its room stays at the edge, and the rest are solved again
            step = self._solve(gradient, curvature, stiffness, held, step)
            outside = (step < least) | (step > most)
            step, held = np.clip(step, least, most), held | outside
            if not outside.any():
                break
        promised = -(step * (gradient + 0.5 * (curvature @ step[..., None])[..., 0])).sum(axis=(1, 2))

        at_low, at_high = (step <= room_below / unit) & (step < 0), (step >= room_above / unit) & (step > 0)
        moved = np.where(self.log, values * np.exp(step), values + step * unit)
        moved = np.where(at_low & (keep == 1), self.lower, np.where(at_high & (keep == 1), self.upper, moved))
        trials = points.copy()
        trials[..., :size] = np.clip(np.where(np.isfinite(moved), moved, values), self.lower, self.upper)
        return trials, promised, at_low | at_high

    def _summed(self, values: np.ndarray) -> np.ndarray:
        """With each shared entry summed over the jobs."""
        if values.shape[1] == 1:
            return values
        result = values.copy()
        result[..., self.shared] = values[..., self.shared].sum(axis=1, keepdims=True)
        return result

    def _solve(
        self,
        gradient: np.ndarray,
        curvature: np.ndarray,
        stiffness: np.ndarray,
        held: np.ndarray,
        step: np.ndarray,
    ) -> np.ndarray:
        """The damped step, in which the held entries move as they do in ``step``."""
        fixed, free = np.where(held, step, 0.0), ~held
        right = -(gradient + (curvature @ fixed[..., None])[..., 0]) * free
        added = np.where(held, 1.0, stiffness)
        added[..., self.shared] /= gradient.shape[1]
        matrix = curvature * (free[..., None] & free[..., None, :]) + added[..., None] * self.identity
        if not len(self.own):
            return fixed + _solved(matrix, right[..., None])[..., 0]
        own, shared = self.own, self.shared
        coupling = matrix[..., own[:, None], shared]
        parts = _solved(
            matrix[..., own[:, None], own], np.concatenate([right[..., own, None], coupling], axis=3)
        )
        reduced = np.concatenate([right[..., shared, None], matrix[..., shared[:, None], shared]], axis=3)
        reduced = (reduced - coupling.swapaxes(2, 3) @ parts).sum(axis=1, keepdims=True)
        common = _solved(reduced[..., 1:], reduced[..., :1])
        fixed[..., shared] += common[..., 0]
        fixed[..., own] += (parts[..., :1] - parts[..., 1:] @ common)[..., 0]
        return fixed


def _solved(matrix: np.ndarray, right: np.ndarray) -> np.ndarray:
    try:
        return np.linalg.solve(matrix, right)
    except (
        np.linalg.LinAlgError
    ):  # one start's matrix is singular to rounding, which must not stop the others
        return np.linalg.pinv(np.nan_to_num(matrix), hermitian=True) @ right
