"""One side of a profile: where to fit next, and where the interval ends."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

#: The first points as shares of the expected reach, and later ones as multiples of the farthest so far.
FIRST, FURTHER = (0.25, 0.5, 0.75, 1.0, 1.25), (1.25, 1.6, 2.0, 2.6, 3.4)
MOST_ROUNDS = 40


class Point(NamedTuple):
    """The best fit at one distance: the signed root of its rise in chi-squared, its loss, its coordinates."""

    height: float
    loss: float
    z: np.ndarray


@dataclass
class Ray:
    """Distances and coordinates are on the search scale, where a log-scale entry is its logarithm.

    Attributes:
        points: by distance. The estimate is at 0.
        tangent: how all coordinates are expected to change with the distance.
        reach, limit: where the interval is expected to end, and how far the ray may go.
        target: the height at which the interval ends.
        noisy: whether fits are costly and their losses noisy, so that fewer are asked for.
    """

    entry: int
    sign: int
    points: dict[float, Point]
    tangent: np.ndarray
    reach: float
    limit: float
    target: float
    noisy: bool
    rounds: int = field(default=0, init=False)

    def proposals(self) -> list[tuple[float, np.ndarray]]:
        """Distances to fit at, each with a start that continues the path. Empty once the end is known."""
        self.rounds += 1
        distances = self._distances() if self.rounds <= MOST_ROUNDS else []
        return [(distance, self._start(distance)) for distance in distances]

    def add(self, distance: float, point: Point) -> None:
        if distance not in self.points or point.loss < self.points[distance].loss:
            self.points[distance] = point

    def bracket(self) -> tuple[float, float | None]:
        """The farthest distance inside the interval, and the next one. A bad fit before it does not count."""
        inner = max(distance for distance, point in self.points.items() if point.height < self.target)
        return inner, min((distance for distance in self.points if distance > inner), default=None)

    def crossing(self) -> float:
        """The distance at which the profile reaches the target, or infinity if it was not seen to."""
        inner, outer = self.bracket()
        if outer is None or math.isinf(self.points[outer].height):
            return math.inf
        low, high = self.points[inner].height, self.points[outer].height
        return inner + (outer - inner) * (self.target - low) / (high - low)

    def _distances(self) -> list[float]:
        inner, outer = self.bracket()
        stride = 2 if self.noisy else 1
        if outer is None:
            ahead = inner * np.array(FURTHER) if inner else self.reach * np.array(FIRST)
            return sorted({min(distance, self.limit) for distance in ahead[::stride].tolist()} - {inner})
        miss = min(abs(self.points[distance].height - self.target) for distance in (inner, outer))
        if miss < (0.3 if self.noisy else 0.01) or outer - inner < (0.1 if self.noisy else 1e-3) * outer:
            return self._gaps(inner)
        crossing = self.crossing()
        guess = crossing if crossing < outer else 0.75 * inner + 0.25 * outer
        # The outer point is fitted again from nearer by, in case it was high only for its poor start.
        return [guess] if self.noisy else [guess, (inner + outer) / 2, outer]

    def _gaps(self, inner: float) -> list[float]:
        """More distances inside the interval, if its points are too few for a curve."""
        widest = np.diff(sorted(d for d in self.points if d <= inner)).max(initial=0)
        if self.noisy or widest <= 0.4 * inner:
            return []
        return sorted({inner * share for share in FIRST[:3]} - self.points.keys())

    def _start(self, distance: float) -> np.ndarray:
        behind = sorted(d for d, point in self.points.items() if d < distance and point.height < self.target)
        last = behind[-1]
        earlier = [d for d in behind if d < 0.95 * last]
        slope = self.tangent
        if earlier:
            slope = (self.points[last].z - self.points[earlier[-1]].z) / (last - earlier[-1])
        start = self.points[last].z + (distance - last) * slope
        start[self.entry] = self.points[0].z[self.entry] + self.sign * distance
        return start
