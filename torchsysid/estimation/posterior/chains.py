"""Metropolis-Hastings chains side by side, for a density that may be known only through an estimate.

A chain keeps the estimate that it accepted and never evaluates it again. That makes it exact whenever
the estimate is unbiased (Andrieu and Roberts, 2009), as a particle filter's likelihood is.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

#: ``[P, n]`` points and ``[P]`` seeds -> ``[P]`` log densities. A row's value depends on that row alone.
LogDensity = Callable[[Tensor, Tensor], Tensor]

SEEDS = 2**62  # seeds are uniform below this
_FREEDOM = 5  # of the Student t that leaps are drawn from: its tails should outlast the posterior's
_ACCEPTANCE = 0.22


class Walk(NamedTuple):
    """Some steps of several chains: ``[chain, step, n]``, and three of ``[chain, step]``.

    ``seeds`` are those with which the log densities were estimated.
    """

    points: Tensor
    log_densities: Tensor
    seeds: Tensor
    accepted: Tensor

    @classmethod
    def join(cls, walks: list[Walk], dim: int) -> Walk:
        """More chains for ``dim=0``, more steps for ``dim=1``."""
        return cls(*(torch.cat(parts, dim) for parts in zip(*walks, strict=True)))

    def select(self, chains: slice = slice(None), steps: slice = slice(None)) -> Walk:
        return Walk(*(part[chains, steps] for part in self))


class Dice(NamedTuple):
    """All the chance in a walk. It is drawn beforehand, so that it does not matter who runs which chain."""

    leaps: Tensor  # [step], whether to leap instead of stepping
    normals: Tensor  # [chain, step, n]
    stretches: Tensor  # [chain, step, 1], which turn a normal into a Student t
    thresholds: Tensor  # [chain, step], logs of uniforms
    seeds: Tensor  # [chain, step]

    def select(self, chains: slice) -> Dice:
        return Dice(self.leaps, *(part[chains] for part in self[1:]))


@dataclass(frozen=True)
class Proposal:
    """A mixture of two moves: a normal step from where a chain is, and a leap to anywhere in the posterior.

    Leaps are nearly independent draws where the posterior is near normal, and they can all be scored in
    one call. Steps work whatever its shape.

    Attributes:
        mean, root: the posterior's mean and the lower Cholesky factor of its covariance, as far as known.
        scale: of a step, against ``root``.
        leaping: the share of leaps.
    """

    mean: Tensor
    root: Tensor
    scale: float
    leaping: float = 0.5

    @classmethod
    def around(cls, mean: Tensor, axes: Tensor) -> Proposal:
        """For a normal posterior whose one-sigma ellipsoid has the rows of ``axes`` as half-axes."""
        return cls(mean, _triangular(axes), 2.38 / math.sqrt(len(mean)))

    def throw(self, chains: int, steps: int, generator: torch.Generator) -> Dice:
        """The random numbers for a walk."""
        empty = self.mean.new_empty
        squares = empty(chains, steps, _FREEDOM).normal_(generator=generator).square()
        return Dice(
            empty(steps).uniform_(generator=generator) < self.leaping,
            empty(chains, steps, len(self.mean)).normal_(generator=generator),
            squares.mean(2, keepdim=True).rsqrt(),
            empty(chains, steps).uniform_(generator=generator).log(),
            empty(chains, steps, dtype=torch.int64).random_(SEEDS, generator=generator),
        )

    def leap_density(self, points: Tensor) -> Tensor:
        """The log density of leaping to ``[..., n]`` points, up to a constant."""
        z = torch.linalg.solve_triangular(self.root.T, points - self.mean, upper=True, left=False)
        return -(_FREEDOM + len(self.mean)) / 2 * (z.square().sum(-1) / _FREEDOM).log1p()

    def adapted(self, recent: Walk, last: Walk, leaps: Tensor) -> Proposal:
        """The shape from the ``recent`` draws, and the step and the share of leaps from the ``last`` walk."""
        n, points = len(self.mean), recent.points.flatten(0, 1)
        moves = int(recent.accepted.sum())
        trust = moves / (moves + 2 * n * n + 10)  # a covariance takes about n * n accepted steps to learn
        offsets = (points - points.mean(0)) * math.sqrt(trust / len(points))
        root = _triangular(torch.cat([offsets, math.sqrt(1 - trust) * self.root.T]))
        growth = (root.diagonal() / self.root.diagonal()).abs().log().mean().exp().item()

        def rate(kind: Tensor) -> float:
            return (last.accepted[:, kind].sum().item() + _ACCEPTANCE) / (last.accepted[:, kind].numel() + 1)

        change = min(max(rate(~leaps) / _ACCEPTANCE, 0.1), 4) ** 0.6
        scale = min(self.scale * change / math.sqrt(growth), 4 / math.sqrt(n))
        leaping = min(max(4 * rate(leaps), 0.2), 0.8)
        return replace(self, mean=points.mean(0), root=root, scale=scale, leaping=leaping)


def walk(density: LogDensity, start: Walk, proposal: Proposal, dice: Dice) -> Walk:
    """Go on from the last step of ``start``, for as many steps as there are dice."""
    point, height, seed = start.points[:, -1], start.log_densities[:, -1], start.seeds[:, -1]
    moves = dice.normals @ proposal.root.T
    targets = proposal.mean + moves * dice.stretches
    heights = torch.zeros_like(dice.thresholds)
    if dice.leaps.any():
        scored = density(targets[:, dice.leaps].flatten(0, 1), dice.seeds[:, dice.leaps].flatten())
        heights[:, dice.leaps] = scored.view(len(point), -1)
    odds = proposal.leap_density(targets)

    steps = []
    for step, leap in enumerate(dice.leaps.tolist()):
        if leap:
            trial, trial_height = targets[:, step], heights[:, step]
            ratio = trial_height - height + proposal.leap_density(point) - odds[:, step]
        else:
            trial = point + proposal.scale * moves[:, step]
            trial_height = density(trial, dice.seeds[:, step])
            ratio = trial_height - height
        accepted = dice.thresholds[:, step] < ratio
        point = torch.where(accepted[:, None], trial, point)
        height = torch.where(accepted, trial_height, height)
        seed = torch.where(accepted, dice.seeds[:, step], seed)
        steps.append((point, height, seed, accepted))
    return Walk(*(torch.stack(parts, 1) for parts in zip(*steps, strict=True)))


def _triangular(rows: Tensor) -> Tensor:
    """A lower triangular root of ``rows.T @ rows``, without squaring its condition number."""
    return torch.linalg.qr(rows, mode="r").R.T
