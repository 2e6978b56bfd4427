"""The loop of Gaussian process optimisation: ``ask`` for points, ``tell`` their losses."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from torchsysid.optim.gaussian_process.region import Region

if TYPE_CHECKING:
    from torchsysid.optim.gaussian_process.landscape import Landscape

_CANDIDATES = 300
_LEAST_LEVEL = 10.0  # in standard deviations of the noise: closer in, the slope would drown in it
_MARGIN = 4.0  # in the same unit: means this close to the lowest count as equal
_NEGLIGIBLE = 0.02  # noise, as a share of the level
_SUCCESS = 0.6  # the share of new points that should fall under the level


@dataclass(frozen=True)
class Settings:
    """The options of ``optim.GPO``, which describes them."""

    population: int | None = None
    initial: int | None = None
    confidence: float = 1.96
    zoom: bool = True
    debias: bool = False


@dataclass
class Search:
    """Minimises a noisy loss over unit coordinates. All tensors are float64 on the CPU.

    Each round moves a region onto the best points so far, models the loss there, takes the minimiser of
    the model's mean as the estimate, and queues the next points by their confidence bounds. The fields
    are plain data that is replaced and never written into, so ``vars(search)`` is a checkpoint.

    Attributes:
        lower, upper: ``[n]`` limits, infinite at an open end.
        estimate, loss: the answer so far and its expected loss.
        points, losses: every evaluation. A failure has an infinite loss.
        queue: the points to evaluate next.
        level: how far the loss rises from its lowest value to the region's edge.
        noise: the standard deviation of what the model cannot explain, be it noise or misfit.
        repeats: the same for noise alone, from each time that the best point was evaluated again.
        repeating: whether the last point in the queue is such a repeat.
        radius: how far candidates lie from the estimate, in radii of the region.
        promising, promised: candidates of the last round, and cautious predictions of their losses.
    """

    lower: Tensor
    upper: Tensor
    estimate: Tensor
    points: Tensor
    losses: Tensor
    queue: Tensor
    centre: Tensor
    shape: Tensor
    promising: Tensor
    promised: Tensor
    loss: float = math.inf
    level: float = math.inf
    noise: float = 0.0
    repeats: list[float] = field(default_factory=list)
    repeating: bool = False
    radius: float = 0.7
    rounds: int = 0
    hyper: Tensor | None = None

    @classmethod
    def begin(
        cls,
        start: Tensor,
        lower: Tensor,
        upper: Tensor,
        settings: Settings,
        generator: torch.Generator,
        reach: Tensor | float = 1.0,
    ) -> Search:
        """A search whose first points are ``start`` and a Sobol design within ``reach`` of it."""
        closed = lower.isfinite() & upper.isfinite()
        reach = torch.where(closed, 1.0, 0.5) * (torch.zeros_like(start) + reach)
        low, high = (start - reach).clamp(min=lower), (start + reach).clamp(max=upper)
        count = settings.initial or min(6 + 3 * len(start), 100)
        queue = torch.cat([start[None], torch.lerp(low, high, sobol(count, len(start), generator)[1:])])
        shape = torch.diag(len(start) * ((high - low) / 2).square() + 1e-26)
        nothing = queue[:0], queue[:0, 0]
        return cls(lower, upper, start, *nothing, queue, (low + high) / 2, shape, *nothing)

    @property
    def region(self) -> Region:
        """The ellipsoid around the points whose loss is within ``level`` of the lowest."""
        return Region(self.centre, self.shape)

    @property
    def noise_limited(self) -> bool:
        """Whether noise is what keeps the region from shrinking."""
        return self.level < 1.5 * _LEAST_LEVEL * self.true_noise

    @property
    def exhausted(self) -> bool:
        """Whether the region has shrunk so far that going on cannot help. Noise keeps it from that."""
        return bool(self.shape.diagonal().max() < 1e-20) or self.level < 1e-13 * abs(self.loss) < math.inf

    @property
    def true_noise(self) -> float:
        """The standard deviation of the noise near the estimate: 0 until a repeat has confirmed some."""
        recent = self.repeats[-4:]
        return min(self.noise, 1.2 * math.hypot(*recent) / math.sqrt(max(len(recent), 1)))

    def tell(self, points: Tensor, losses: Tensor, settings: Settings, generator: torch.Generator) -> None:
        """Take in the losses of the queue, or of any other points, and set the estimate and a new queue."""
        self._record(points, losses)
        n, finite = len(self.lower), self.losses.isfinite()
        population = settings.population or min(max(4, n + 2), 12)
        if finite.sum() < min(n + 2, 20):
            self._scatter(population, generator)
            return

        from torchsysid.optim.gaussian_process.landscape import FIT_ERRORS

        if settings.zoom:
            self._zoom(self.points[finite], self.losses[finite])
        else:
            self.level, self.radius = (self.losses[finite].max() - self.losses.min()).item() or 1.0, 2.0
        try:
            landscape = self.landscape(settings, refit=True)
            self._plan(landscape, population, settings, generator)
        except FIT_ERRORS:
            self._scatter(population, generator)

    def afresh(self) -> Search:
        """The search for a loss whose noise has changed: the same region, its best points queued again."""
        best = self.losses.argsort(stable=True)[: 3 * len(self.lower) + 5]
        queue = torch.cat([self.estimate[None], self.points[best]])
        nothing = queue[:0], queue[:0, 0]
        return Search(
            self.lower, self.upper, self.estimate, *nothing, queue, self.centre, self.shape, *nothing
        )

    def landscape(self, settings: Settings, refit: bool = False) -> Landscape:
        """The model of the loss around the estimate."""
        from torchsysid.optim.gaussian_process.landscape import Landscape

        finite = self.losses.isfinite()
        data = self.points[finite], self.losses[finite]
        landscape = Landscape(*data, self.region, self.level, self.hyper, self.noise, refit)
        if refit:
            self.hyper, self.noise = landscape.process.hyper, landscape.process.noise * self.level
        if settings.debias:
            landscape.debias(self.true_noise)
        return landscape

    def _record(self, points: Tensor, losses: Tensor) -> None:
        if self.hyper is not None:
            best = self.losses.min().item()
            if self.repeating and torch.equal(points[-1], self.queue[-1]) and losses[-1].isfinite():
                self.repeats = [*self.repeats[-3:], abs(losses[-1].item() - best) / math.sqrt(2)]
            inside = int((losses < best + self.level).sum())
            change = math.exp((inside - _SUCCESS * len(losses)) / max(len(losses), 4))
            self.radius = min(max(self.radius * change, 0.1), 1.5)
        self.points, self.losses = torch.cat([self.points, points]), torch.cat([self.losses, losses])
        self.repeating, self.rounds = False, self.rounds + 1

    def _zoom(self, points: Tensor, losses: Tensor) -> None:
        """Lower the level to the best few points, unless noise forbids, and enclose all that lie under it."""
        rises = losses - losses.min()
        ranked = rises.kthvalue(min(3 * len(self.lower) + 1, 100, len(losses))).values.item()
        if ranked == 0:  # ties
            ranked = rises[rises > 0].min().item() if rises.any() else 1.0
        self.level = max(ranked, _LEAST_LEVEL * self.true_noise)
        # Misfit looks like noise to the model and would stop the zoom, so noise has to show in a repeat.
        doubtful = self.noise > self.true_noise or self.rounds % 3 == 0
        self.repeating = doubtful and _LEAST_LEVEL * self.noise > ranked
        promising = self.promising[self.promised - losses.min() < self.level]
        region = self.region.moved_to(torch.cat([points[rises <= self.level], promising]))
        self.centre, self.shape = region.centre, region.shape

    def _plan(self, landscape: Landscape, count: int, settings: Settings, generator: torch.Generator) -> None:
        region, incumbent = landscape.region, landscape.incumbent()
        minimum = landscape.minimum(incumbent, 0.7 * self.radius, self.lower, self.upper)
        anchors = torch.stack([minimum, incumbent])
        cloud = anchors.repeat(max(_CANDIDATES // 2, count), 1)
        cloud = (cloud + region.steps(len(cloud), self.radius, generator)).clamp(self.lower, self.upper)
        candidates = torch.cat([anchors, cloud[~self._near_failure(region, cloud, 1)]])
        mean, covariance = landscape.posterior(candidates)
        cautious = mean + covariance.diagonal().clamp(min=0).sqrt()

        noise = landscape.process.noise
        # The model may extrapolate to a minimum that is not there, or to one where the loss fails.
        unsafe = cautious[0] > cautious[1] + noise or self._near_failure(region, anchors, len(minimum) + 1)[0]
        self.estimate = anchors[int(unsafe)]
        self.loss = landscape.to_loss(mean[int(unsafe)]).item()
        if settings.zoom and self.true_noise < _NEGLIGIBLE * self.level:  # then no evaluation is merely lucky
            self.estimate, self.loss = self.points[self.losses.argmin()], self.losses.min().item()
        self.promising, self.promised = candidates, landscape.to_loss(cautious)

        # The plain bound heaps points on the estimate, where they say little about the slope.
        margins = [_MARGIN * self.true_noise / self.level * settings.zoom] * count
        if count > 1 or self.rounds % 4 == 0:
            margins[0] = 0.0
        self.queue = candidates[_lowest_bounds(mean, covariance, noise, settings.confidence, margins)]
        self.repeating = self.repeating and (count > 1 or self.rounds % 4 == 1)
        if self.repeating:  # not quite the same point, so that the noise of a seeded simulator shows too
            again = self.points[self.losses.argmin()] + region.steps(1, 0.02, generator)
            self.queue = torch.cat([self.queue[:-1], again.clamp(self.lower, self.upper)])

    def _near_failure(self, region: Region, points: Tensor, neighbours: int) -> Tensor:
        """Whether the loss failed at any of each point's nearest evaluated neighbours."""
        failed = self.losses.isinf()
        if not failed.any():
            return failed.new_zeros(len(points))
        distances = torch.cdist(region.rounded(points), region.rounded(self.points))
        return failed[distances.topk(min(neighbours, len(failed)), largest=False).indices].any(1)

    def _scatter(self, count: int, generator: torch.Generator) -> None:
        """Go on without a model: fill the region, and try at all distances from the best point, if any."""
        n = len(self.lower)
        queue = self.centre + (2 * sobol(count, n, generator) - 1) * (self.shape.diagonal() / n).sqrt()
        if self.losses.isfinite().any():
            self.estimate, self.loss = self.points[self.losses.argmin()], self.losses.min().item()
            closeness = queue.new_empty(count, 1).uniform_(-6, 1, generator=generator).clamp(max=0).exp()
            queue = torch.lerp(self.estimate, queue, closeness)
        self.queue, self.repeating = queue.clamp(self.lower, self.upper), False


def _lowest_bounds(
    mean: Tensor, covariance: Tensor, noise: float, confidence: float, margins: list[float]
) -> list[int]:
    """For each margin the candidate with the lowest confidence bound, given those chosen before it."""
    chosen: list[int] = []
    covariance = covariance.clone()
    for margin in margins:
        deviation = covariance.diagonal().clamp(min=0).sqrt()
        bound = mean.clamp(min=mean.min() + margin) - confidence * deviation
        bound[chosen] = math.inf
        chosen.append(int(bound.argmin()))
        link = covariance[chosen[-1]].clone()
        covariance.addr_(link, link, alpha=-1 / (deviation[chosen[-1]].item() ** 2 + noise**2))
    return chosen


def sobol(count: int, n: int, generator: torch.Generator) -> Tensor:
    """``[count, n]`` points that fill the unit box evenly."""
    with torch.device("cpu"):
        seed = int(torch.randint(2**62, (), generator=generator))
        return torch.quasirandom.SobolEngine(n, scramble=True, seed=seed).draw(count, dtype=torch.float64)
