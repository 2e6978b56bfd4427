"""What fresh filter runs say about an estimate: its loss, their noise, the slope and the curvature."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from torchsysid.estimation.problem import Problem
from torchsysid.estimation.stochastic import lopsided
from torchsysid.estimation.stochastic.curvature import MOST_ENTRIES, measure_bowl
from torchsysid.optim.gaussian_process.region import Region
from torchsysid.optim.quadratic import coefficients

Loss = Callable[[Tensor], Tensor]

RUNS = 24
MOST_NOISE = 1.2  # the largest standard deviation of one run's log-likelihood that is put up with
MOST_PARTICLES = 100_000
_FAR = 2.0  # a gain from which the estimate is plainly on a slope, and no closer look is taken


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
        minimum: ``[n]``, where that lower loss is, if it was located. ``covariance`` then belongs to it.
        doubt: the gain that is expected to remain there.
    """

    on_bound: Tensor
    undetermined: Tensor
    covariance: Tensor
    gain: float
    minimum: Tensor | None = None
    doubt: float = math.inf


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
    on_bound = _on_bound(loss, estimate, repeats, limits, deviations)
    covariance, inner = estimate.new_zeros(n, n), (~on_bound).nonzero()[:, 0]
    if repeats.loss == math.inf or len(inner) > MOST_ENTRIES:
        return Curvature(on_bound, ~on_bound, covariance, math.inf)
    if not len(inner):
        return Curvature(on_bound, ~on_bound, covariance, 0.0)

    # A likelihood often bends sharply at a bound, so keep off it. Move inwards if that leaves no room.
    clearance = torch.minimum(estimate - lower, upper - estimate)
    room = torch.maximum(0.7 * clearance, deviations.width.clamp(max=0.1)).clamp(max=10)[inner]
    start = estimate[inner]
    centre = start.clamp(lower[inner] + room, upper[inner] - room)
    points, losses = [start.expand(len(repeats.losses), -1)], [repeats.losses]

    def inner_loss(added: Tensor) -> Tensor:
        points.append(added)
        losses.append(loss(estimate.repeat(len(added), 1).index_copy(1, inner, added)))
        return losses[-1]

    at_centre = repeats.losses if torch.equal(centre, start) else inner_loss(centre.expand(RUNS, -1))
    noise = min(repeats.noise, 3.0)
    rise = max(0.3, 3 * noise)
    axes = Region(centre, deviations.shape[inner][:, inner]).root * math.sqrt(2 * rise)
    least = 10 * coefficients(len(inner))
    bowl = measure_bowl(inner_loss, centre, at_centre, axes, room, rise, least, generator)
    if bowl is None:
        return Curvature(on_bound, ~on_bound, covariance, math.inf)
    known, gain = ~bowl.undetermined, bowl.seen_from(start - centre).gain
    undetermined = torch.zeros_like(on_bound).index_copy(0, inner, ~known)
    covariance[inner[:, None], inner] = bowl.covariance * known * known[:, None]
    if len(inner) <= lopsided.MOST_ENTRIES and gain < _FAR:
        runs, ends = (torch.cat(points), torch.cat(losses)), (lower[inner], upper[inner])
        found = lopsided.measure_minimum(
            inner_loss, start, bowl.least_covariance, runs, noise, ends, generator
        )
        if found is not None:
            covariance[inner[:, None], inner] = found.covariance
            minimum = estimate.index_copy(0, inner, found.point)
            return Curvature(
                on_bound, torch.zeros_like(on_bound), covariance, found.gain, minimum, found.doubt
            )
    return Curvature(on_bound, undetermined, covariance, gain)


def _on_bound(
    loss: Loss, estimate: Tensor, repeats: Repeats, limits: tuple[Tensor, Tensor], deviations: Region
) -> Tensor:
    """``[n]``: the entries that lie on a bound and matter. One without effect may have drifted there."""
    below, above = estimate - limits[0], limits[1] - estimate
    on_bound = torch.minimum(below, above) < 0.05 * deviations.width.clamp(max=0.2)
    for entry in on_bound.nonzero()[:, 0]:
        across = estimate.repeat(RUNS // 3, 1)
        across[:, entry] += 0.9 if below[entry] <= above[entry] else -0.9
        change = Repeats(loss(across.clamp(*limits))).loss - repeats.loss
        on_bound[entry] = abs(change) > 0.1 + 1.5 * min(repeats.noise, 3.0)
    return on_bound
