"""How much a global search does, and when two of its ends count as one."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from torchsysid.estimation.surface import Surface
from torchsysid.optim.search import default_directions

SEARCH_RTOL, DESCENT_RTOL = 1e-3, 1e-5
#: Two ends agree if their losses differ by less than this share (for a likelihood, this much a measurement).
AGREEMENT = 1e-3
ROUGH = 2e-5  # the tolerance of a local fit here

SAMPLED_EXPERIMENTS, SAMPLED_ROWS = 16, 2000


class Effort(NamedTuple):
    """How much one attempt does. It depends on the problem's size alone, so that a seed fixes the answer."""

    starts: int
    searchers: int
    generations: int
    among: int
    iterations: int

    @classmethod
    def of(cls, surface: Surface, budget: int) -> Effort:
        objective = surface.objective
        size, n, slowness = objective.free.directions, objective.engine.system.n, objective.engine.slowness
        jobs, steps = min(len(surface.jobs), SAMPLED_EXPERIMENTS), 60 + min(objective.schedule.stops, 20_000)
        cost = jobs * steps * n * (1 + size)
        starts = 8 * int(np.clip(min(4 + size // 2, 8, 2e6 / cost), 1, None)) if slowness < 2 else 4
        starts = int(np.clip(budget // 100, 1, starts))
        searchers = max(1, starts // 8)
        affordable = 0.2 * budget // (searchers * (default_directions(size) + 5))
        generations = int(min((6, 3, 2)[slowness], affordable)) if size <= 30 else 0
        among = int(np.clip(budget // (10 * starts), 1, 8))
        return cls(starts, searchers, generations, among, iterations=60)


def agreeing(surface: Surface, losses: np.ndarray) -> np.ndarray:
    """Which of the losses are as good as the best, for all that a rough fit can tell."""
    count, energy = (part[surface.jobs].sum() for part in surface.sizes)
    best = losses.min()
    if best == math.inf:
        return np.zeros(len(losses), dtype=bool)
    slack = (
        AGREEMENT * count
        if surface.likelihood
        else AGREEMENT * best + 10 * DESCENT_RTOL * math.sqrt(best * energy) + DESCENT_RTOL**2 * energy
    )
    return np.isfinite(losses) & (losses <= best + slack)
