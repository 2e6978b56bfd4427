"""Where local fits begin: random points of the box, the random search's best, and changes to a good point."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from torchsysid.estimation.surface import Surface
from torchsysid.optim.search import Search

#: How far below the size of its bounds an entry whose range holds zero is looked for.
DECADES = 7


class Starts:
    """Draws the free local entries of points, the same for every job. ``centre`` is the model's own."""

    def __init__(self, surface: Surface, centre: np.ndarray, rng: np.random.Generator) -> None:
        self.lower, self.upper, self.log, self.width = surface.limits
        self.rng, self.centre, self.size = rng, centre, len(self.lower)
        self.box = surface.objective.local_box
        self.closed = np.isfinite(self.lower) & np.isfinite(self.upper)
        self.nearest_zero = np.clip(0.0, self.lower, self.upper)
        self.reaches_zero = self.closed & ~self.log & (np.abs(self.nearest_zero) <= 0.01 * self.width)
        # So many unbounded entries are a network's weights, whose own values are a better start than any draw.
        self.weights = ~self.closed & ((~self.closed).sum() > 12)

    def draw(self, count: int) -> np.ndarray:
        """``[count, D]``. Half are even over the box. The others also try every size of the linear entries."""
        rng, shape = self.rng, (count, self.size)
        even = rng.permuted((np.arange(count)[:, None] + rng.random(shape)) / count, axis=0)
        values = self.box.from_unit(torch.from_numpy(even).to(self.box.lower.device)).cpu().numpy()
        depth = DECADES * rng.random((count, 1)) * (np.arange(count) % 2)[:, None]
        factors = 10 ** -(depth * np.where(rng.random((count, 1)) < 0.5, 1.0, rng.random(shape)))
        # Bounds far above 1 may stand for none, so some draws also try everyday sizes.
        everyday = np.minimum(1, 10 ** rng.uniform(-4, 4, shape) / self.width)
        factors = np.where(
            (self.width > 10**DECADES) & (np.arange(count) % 4 == 1)[:, None], everyday, factors
        )
        values = np.where(
            self.reaches_zero, self.nearest_zero + (values - self.nearest_zero) * factors, values
        )

        size = 0.5 * self.width * 10 ** (rng.normal(size=shape) * rng.uniform(0.2, 2.5, (count, 1)))
        sign = np.where(rng.random(shape) < np.where(self.centre == 0, 0.5, 0.2), -1.0, 1.0) * np.where(
            self.centre < 0, -1, 1
        )
        free = np.where(self.log, self.centre * size / (0.5 * self.width), sign * size)
        free = np.where(
            free < self.lower, 2 * self.lower - free, np.where(free > self.upper, 2 * self.upper - free, free)
        )
        weights = (
            self.centre + 0.3 * self.centre[self.weights].std() * rng.normal(size=shape)
            if self.weights.any()
            else free
        )
        return np.clip(
            np.where(self.closed, values, np.where(self.weights, weights, free)), self.lower, self.upper
        )

    def screened(self, score: Callable[[np.ndarray], np.ndarray], count: int, among: int) -> np.ndarray:
        """``count`` draws, each the best of ``among``, which keeps them apart and mostly solvable."""
        drawn = self.draw(count * among)[self.rng.permutation(count * among)]
        winners = score(drawn).reshape(count, among).argmin(axis=1)
        return drawn.reshape(count, among, -1)[np.arange(count), winners]

    def around(self, good: np.ndarray, count: int) -> np.ndarray:
        """Copies of the ``good`` points with a few entries drawn anew, and for some, all the others shaken."""
        rng, points = self.rng, good[np.arange(count) % len(good)]
        anew = rng.random(points.shape) < rng.uniform(0, 0.5, (count, 1))
        anew[np.arange(count), rng.integers(self.size, size=count)] = True
        shaken = points * np.exp(rng.normal(size=points.shape) * rng.choice([0, 0.1, 0.5], (count, 1)))
        return np.clip(
            np.where(anew, self.draw(count)[rng.permutation(count)], shaken), self.lower, self.upper
        )

    def searched(
        self,
        scores: Iterator[Callable[[np.ndarray], np.ndarray]],
        starts: np.ndarray,
        generations: int,
        batched: bool,
    ) -> np.ndarray:
        """The best point of an adaptive random search from each start, which takes one score a generation."""
        box = self.box
        generator = torch.Generator().manual_seed(int(self.rng.integers(2**62)))
        unit = box.to_unit(torch.from_numpy(starts).to(box.lower.device))
        search = Search(unit, box.to_unit(box.lower), box.to_unit(box.upper), step=0.3, generator=generator)
        for _, score in zip(range(generations), scores, strict=False):

            def on_unit(points: Tensor, score: Callable[[np.ndarray], np.ndarray] = score) -> Tensor:
                return torch.from_numpy(score(box.from_unit(points).cpu().numpy())).to(points.device)

            search.step(on_unit, rescore=batched)
        return box.from_unit(search.points).cpu().numpy()
