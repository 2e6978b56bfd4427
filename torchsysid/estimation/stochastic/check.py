"""What fresh filter runs say about an estimate: its loss, their noise, the slope and the curvature."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from torchsysid.estimation.problem import Problem
from torchsysid.estimation.stochastic.curvature import MOST_ENTRIES, coefficients, measure_bowl
from torchsysid.optim.gaussian_process.region import Region

Loss = Callable[[Tensor], Tensor]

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


@dataclass(frozen=True)
class Curvature:
    """The shape of the loss at an estimate, in unit coordinates.

    Attributes:
        on_bound: ``[n]``. These entries were held fixed.
        undetermined: ``[n]``. The loss hardly depends on these entries, or on a combination of them.
        covariance: ``[n, n]``, zero for both kinds.
        gain: how much lower the loss seems to be nearby. Infinite where that could not be measured.
    """

    on_bound: Tensor
    undetermined: Tensor
    covariance: Tensor
    gain: float


def curvature_at(
    loss: Loss,
    estimate: Tensor,
    repeats: Repeats,
    limits: tuple[Tensor, Tensor],
    deviations: Region,
    generator: torch.Generator,
) -> Curvature:
    """Measure the loss about one standard error around ``estimate``. ``deviations`` is a guess at that."""
    (lower, upper), n = limits, len(estimate)
    clearance = torch.minimum(estimate - lower, upper - estimate)
    near_lower = clearance == estimate - lower
    on_bound = clearance < 0.05 * deviations.width.clamp(max=0.2)
    for entry in on_bound.nonzero()[:, 0]:  # an entry without effect may have drifted there
        across = estimate.repeat(RUNS // 3, 1)
        across[:, entry] += 0.9 if near_lower[entry] else -0.9
        change = Repeats(loss(across.clamp(lower, upper))).loss - repeats.loss
        on_bound[entry] = abs(change) > 0.1 + 1.5 * min(repeats.noise, 3.0)
    covariance, inner = estimate.new_zeros(n, n), (~on_bound).nonzero()[:, 0]
    if repeats.loss == math.inf or len(inner) > MOST_ENTRIES:
        return Curvature(on_bound, ~on_bound, covariance, math.inf)
    if not len(inner):
        return Curvature(on_bound, ~on_bound, covariance, 0.0)

    # A likelihood often bends sharply at a bound, so keep off it. Move inwards if that leaves no room.
    room = torch.maximum(0.7 * clearance, deviations.width.clamp(max=0.1)).clamp(max=10)[inner]
    centre = estimate[inner].clamp(lower[inner] + room, upper[inner] - room)

    def inner_loss(points: Tensor) -> Tensor:
        return loss(estimate.repeat(len(points), 1).index_copy(1, inner, points))

    moved = not torch.equal(centre, estimate[inner])
    at_centre = inner_loss(centre.expand(RUNS, -1)) if moved else repeats.losses
    rise = max(0.3, 3 * min(repeats.noise, 3.0))
    axes = Region(centre, deviations.shape[inner][:, inner]).root * math.sqrt(2 * rise)
    least = 10 * coefficients(len(inner))
    bowl = measure_bowl(inner_loss, centre, at_centre, axes, room, rise, least, generator)
    if bowl is None:
        return Curvature(on_bound, ~on_bound, covariance, math.inf)
    known = ~bowl.undetermined
    covariance[inner[:, None], inner] = bowl.covariance * known * known[:, None]
    undetermined = torch.zeros_like(on_bound).index_copy(0, inner, ~known)
    return Curvature(on_bound, undetermined, covariance, bowl.seen_from(estimate[inner] - centre).gain)
