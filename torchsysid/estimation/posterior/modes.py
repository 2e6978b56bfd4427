"""Find the separate modes of a posterior, and lay them on top of each other so that one chain visits all."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from torchsysid.estimation.posterior.chains import SEEDS, LogDensity
from torchsysid.estimation.posterior.density import Density
from torchsysid.estimation.posterior.sampler import Sampler
from torchsysid.optim.gaussian_process.search import sobol
from torchsysid.optim.search import LARGEST_QUADRATIC, Search

_SEARCHERS = 8
#: In units of the log density: how far below the highest a mode may lie, and a valley that parts two.
_LOWEST, _VALLEY = 12.0, 5.0
_LEAST_SHARE = 1e-3


@dataclass(frozen=True)
class Stacked:
    """A density with several modes, as one around the first of them.

    Each mode owns the points that are nearest to it in its own metric, and an affine map takes it onto the
    first. The sum of those images has one mode. A point's seed picks one of them by ``shares``, which
    estimates that sum without bias. So the chains stay exact, and each accepted step may change the mode.

    Attributes:
        centres, axes: ``[modes, n]``, and ``[modes, n, n]`` with the one-sigma half-axes in rows.
        shares: ``[modes]``, about the probability of each.
    """

    density: LogDensity
    centres: Tensor
    axes: Tensor
    shares: Tensor

    def __call__(self, points: Tensor, seeds: Tensor) -> Tensor:
        modes, points = self._picked(seeds), self.unstack(points, seeds)
        z = torch.linalg.solve(self.axes, points - self.centres[:, None], left=False)
        weights = self.axes.slogdet().logabsdet - self.shares.log()
        heights = self.density(points, seeds) + weights[modes]
        return torch.where(z.norm(dim=2).argmin(dim=0) == modes, heights, -math.inf)

    def unstack(self, points: Tensor, seeds: Tensor) -> Tensor:
        """The points of the original density that ``[..., n]`` points stand for with these seeds."""
        modes, maps = self._picked(seeds), torch.linalg.inv(self.axes[0]) @ self.axes
        return self.centres[modes] + ((points - self.centres[0])[..., None] * maps[modes]).sum(-2)

    def _picked(self, seeds: Tensor) -> Tensor:
        return torch.bucketize(seeds.double() / SEEDS, self.shares.cumsum(0)[:-1])


def stacked_modes(density: Density, start: Tensor, generator: torch.Generator) -> Stacked | None:
    """Nothing, unless searches from all over the box find a mode that a valley parts from ``start``."""
    if len(start) > LARGEST_QUADRATIC:
        return None
    sampler = Sampler(density, 1, generator, None)
    points = torch.cat([start[None], _search_ends(density, sampler)])
    heights = sampler.score(points.repeat(4, 1)).view(4, -1).mean(0)
    peaks = _parted(sampler, points, heights)
    if len(peaks) == 1:
        return None

    # A point on a ridge or on a slope is no mode, though a straight line from it leaves the high ground.
    bowls = {k: sampler.bowl(points[k], heights[k, None]) for k in peaks}
    found = {k: bowl.axes / 2 for k, bowl in bowls.items() if bowl and not bowl.flat.any() and bowl.gain < 1}
    if peaks[0] not in found:
        return None
    centres, axes = points[list(found)], torch.stack(list(found.values()))
    shares = (heights[list(found)] + axes.slogdet().logabsdet).softmax(0)
    kept = shares.argsort(descending=True)[: int((shares > _LEAST_SHARE).sum())]
    return Stacked(density, centres[kept], axes[kept], shares[kept] / shares[kept].sum())


def _parted(sampler: Sampler, points: Tensor, heights: Tensor) -> list[int]:
    """The highest point of each group that a valley parts from the others, the highest first.

    The first point has a group however low it is, since the chains would otherwise start there unopposed.
    """
    highest, *others = heights.argsort(descending=True).tolist()
    peaks, along = [highest], points.new_tensor([0.2, 0.35, 0.5, 0.65, 0.8])[:, None]
    for k in others:
        if k == 0 or heights[k] > heights[highest] - _LOWEST:
            lines = torch.lerp(points[peaks, None], points[k], along)
            floors = sampler.score(lines.flatten(0, 1)).view(len(peaks), -1).amin(1)
            if (floors < heights[k] - _VALLEY).all():
                peaks.append(k)
    return peaks


def _search_ends(density: Density, sampler: Sampler) -> Tensor:
    n, generator = len(density.closed), sampler.generator

    def points_at(unit: Tensor) -> Tensor:
        return density.points(density.box.from_unit(unit))

    search = Search(
        sobol(_SEARCHERS, n, generator), *density.limits, step=0.1, generator=generator, restart=False
    )
    for _ in range(15 + 4 * n):
        search.step(lambda unit: -sampler.score(points_at(unit)))
    return points_at(search.points)
