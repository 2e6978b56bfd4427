"""Several filter runs at one point: its loss, their noise, and the particles that this calls for."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from torchsysid.estimation.problem import Problem

RUNS = 24
MOST_NOISE = 1.2  # the largest standard deviation of one run's log-likelihood that is put up with
MOST_PARTICLES = 100_000


@dataclass(frozen=True)
class Repeats:
    """The losses of several filter runs at one point."""

    losses: Tensor

    @property
    def loss(self) -> float:
        """Minus the log of their mean likelihood. Their mean loss would be half a variance too high."""
        return math.log(len(self.losses)) - (-self.losses).logsumexp(0).item()

    @property
    def error(self) -> float:
        """The Monte Carlo standard error of ``loss``."""
        ratios = (self.loss - self.losses).exp()
        return (ratios.std() / math.sqrt(len(ratios))).nan_to_num(math.inf).item()

    @property
    def noise(self) -> float:
        """The standard deviation of one run, infinite if any run lost all its particles."""
        return self.losses.std().nan_to_num(math.inf).item()


def add_particles(problem: Problem, noise: float) -> bool:
    """Raise the number of particles if ``noise`` is too much and the limit allows. Says whether it did."""
    particles = problem.filter.particles
    if noise <= MOST_NOISE or particles >= MOST_PARTICLES:
        return False
    factor = min(2 * noise**2, 10)  # the variance falls like 1 / particles: aim at a half
    problem.filter.particles = min(int(float(f"{factor * particles:.2g}")), MOST_PARTICLES)
    return True


def quieten(problem: Problem, repeat: Callable[[], Tensor]) -> Repeats:
    """The runs of ``repeat`` at one point, with as many more particles as their noise calls for."""
    while True:
        repeats = Repeats(repeat())
        if not add_particles(problem, repeats.noise):
            return repeats
