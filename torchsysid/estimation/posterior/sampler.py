"""Warm up and run the chains. Knows nothing of models."""

from __future__ import annotations

import math
from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from torchsysid.core.importing import library
from torchsysid.estimation.parallel import spread
from torchsysid.estimation.posterior.chains import SEEDS, Dice, LogDensity, Proposal, Walk, walk
from torchsysid.estimation.stochastic.curvature import MOST_ENTRIES, Bowl, measure_bowl

_LEG = 50  # steps between two looks at the progress, and at least between two adaptations
_LEAST_WARMUP, _MOST_WARMUP = 300, 5000
_MOST_THIN = 20
_GUESS = 0.01  # a standard deviation, before any has been measured

Show = Callable[[int], None]  # is told how many steps are done


@dataclass
class Sampler:
    """Adaptive Metropolis-Hastings. The proposal is learnt from all chains in the warm-up, then frozen."""

    density: LogDensity
    chains: int
    generator: torch.Generator
    executor: Executor | None

    def begin(self, centre: Tensor) -> tuple[Walk, Proposal]:
        """Starts scattered around ``centre``, and a proposal from the curvature there."""
        n, centre_seed = len(centre), self._seeds(1)
        at_centre = self.density(centre[None], centre_seed)
        bowl = self.bowl(centre, at_centre) if n <= MOST_ENTRIES else None
        axes = torch.diag(torch.full_like(centre, _GUESS)) if bowl is None else bowl.axes / 2
        points = centre + centre.new_empty(self.chains, n).normal_(generator=self.generator) @ axes
        seeds = self._seeds(self.chains)
        heights = self.density(points, seeds)
        lost = ~(heights > at_centre - 10 - 2 * n)
        points[lost], heights[lost], seeds[lost] = centre, at_centre, centre_seed
        first = Walk(points[:, None], heights[:, None], seeds[:, None], ~lost[:, None])
        return first, Proposal.around(centre, axes)

    def bowl(self, centre: Tensor, at_centre: Tensor) -> Bowl | None:
        """The shape of minus the log density. Its axes reach a rise of 2, which is two standard deviations."""
        axes, room = torch.diag(torch.full_like(centre, _GUESS)), torch.full_like(centre, 3.0)
        return measure_bowl(
            lambda points: -self.score(points), centre, -at_centre, axes, room, 2.0, 0, self.generator
        )

    def warm_up(
        self, history: Walk, proposal: Proposal, steps: int | None, show: Show
    ) -> tuple[Walk, Proposal]:
        """Adapt for ``steps``, or else until the chains agree. Returns the later half of the steps."""
        done, limit = 0, _MOST_WARMUP if steps is None else steps
        while done < limit:
            length = min(_LEG * max(done // (3 * _LEG), 1), limit - done)
            last, leaps = self.run(history, proposal, length, partial(_shifted, show, done))
            done += length
            history = Walk.join([history, last], 1).select(steps=slice(-max(done // 2, length), None))
            proposal = proposal.adapted(history, last, leaps)
            if steps is None and done >= _LEAST_WARMUP and (diagnose(history.points)[0] < 1.05).all():
                break
        return history, proposal

    def keep(self, start: Walk, proposal: Proposal, draws: int, thin: int, show: Show) -> Walk:
        """Every ``thin``-th step. Ctrl-C gives the draws so far, unless there are none."""
        walks, done, size = [start], 0, max(draws // 10, _LEG)
        try:
            while done < draws:
                steps, before = thin * min(size, draws - done), thin * done
                part, _ = self.run(walks[-1], proposal, steps, partial(_shifted, show, before))
                walks.append(part.select(steps=slice(thin - 1, None, thin)))
                done += steps // thin
        except KeyboardInterrupt:
            if len(walks) == 1:
                raise
        return Walk.join(walks[1:], 1)

    def run(self, start: Walk, proposal: Proposal, steps: int, show: Show) -> tuple[Walk, Tensor]:
        """The next ``steps`` steps, and which of them were leaps."""
        legs = [
            proposal.throw(self.chains, min(_LEG, left), self.generator) for left in range(steps, 0, -_LEG)
        ]
        start = start.select(steps=slice(-1, None))
        if self.executor is None:
            result = _walk_legs(self.density, proposal, start, legs, show)
        else:
            each = [slice(chain, chain + 1) for chain in range(self.chains)]
            jobs = [(start.select(chain), [leg.select(chain) for leg in legs]) for chain in each]
            job = partial(_walk_job, self.density, proposal)
            result = Walk.join(spread(self.executor, job, jobs), 0)
            show(steps)
        return result, torch.cat([leg.leaps for leg in legs])

    def score(self, points: Tensor) -> Tensor:
        """Log densities with fresh noise."""
        return self.density(points, self._seeds(len(points)))

    def _seeds(self, count: int) -> Tensor:
        return torch.empty(count, dtype=torch.int64, device="cpu").random_(SEEDS, generator=self.generator)


def diagnose(draws: Tensor) -> tuple[Tensor, Tensor]:
    """Rank-normalised split R-hat and bulk effective sample size of ``[chain, draw, n]``, by ArviZ.

    An entry that never moved, or has too few draws to tell, gets an infinite R-hat and a size of 0.
    """
    array, half = draws.numpy(), draws.shape[1] // 2
    if half < 4:
        return torch.full_like(draws[0, 0], math.inf), torch.zeros_like(draws[0, 0])
    compared = array if len(array) > 1 else array[0, : 2 * half].reshape(2, half, -1)
    statistics = library("arviz_stats.base").array_stats
    with np.errstate(all="ignore"):
        r_hat = torch.from_numpy(statistics.rhat(compared, chain_axis=0, draw_axis=1))
        ess = torch.from_numpy(statistics.ess(array, chain_axis=0, draw_axis=1))
    return r_hat.nan_to_num(math.inf, math.inf), torch.where(r_hat.isfinite(), ess, 0.0)


def thinning(recent: Walk) -> int:
    """How many steps to take for each draw, so that about eight draws are worth an independent one."""
    steps_for_one = recent.accepted.numel() / max(diagnose(recent.points)[1].min().item(), 1.0)
    return min(math.ceil(steps_for_one / 8), _MOST_THIN)


def _shifted(show: Show, before: int, steps: int) -> None:
    show(before + steps)


def _walk_legs(density: LogDensity, proposal: Proposal, start: Walk, legs: list[Dice], show: Show) -> Walk:
    walks = [start]
    for dice in legs:
        walks.append(walk(density, walks[-1], proposal, dice))
        show(_LEG * (len(walks) - 2) + len(dice.leaps))
    return Walk.join(walks[1:], 1)


def _walk_job(density: LogDensity, proposal: Proposal, job: tuple[Walk, list[Dice]]) -> Walk:
    return _walk_legs(density, proposal, *job, show=lambda steps: None)
