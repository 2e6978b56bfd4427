"""Learn where to go, and the shape of the search, from the order of a generation's losses.

This is matrix adaptation (Beyer and Sendhoff, "Simplify your covariance matrix adaptation evolution
strategy", 2017), with negative weights on the failures. A searcher's candidates are its centre plus
its shape times standard normal directions. A shape is ``[S, n, n]``, or its diagonal ``[S, n]``.
"""

from __future__ import annotations

import functools
import math

import numpy as np

LARGEST_FULL_SHAPE = 64


def unit_shape(n: int) -> np.ndarray:
    """The shape that prefers no direction. Many entries get a diagonal, whose cost is linear."""
    return np.eye(n) if n <= LARGEST_FULL_SHAPE else np.ones(n)


def stretch(shape: np.ndarray, directions: np.ndarray) -> np.ndarray:
    """``[S, P, n]`` directions as moves."""
    return directions @ shape.mT if shape.ndim == 3 else directions * shape[:, None]


def extent(shape: np.ndarray) -> np.ndarray:
    """``[S, n]``: the standard deviation of each entry's moves."""
    return np.sqrt(np.einsum("sij,sij->si", shape, shape)) if shape.ndim == 3 else np.abs(shape)


def scaled(shape: np.ndarray, factors: np.ndarray) -> np.ndarray:
    """The shape whose moves are longer by ``[S, n]`` or ``[S, 1]`` factors."""
    return shape * (factors[..., None] if shape.ndim == 3 else factors)


class Ranking:
    """The weights and learning rates for ``count`` directions in ``n`` entries."""

    def __init__(self, n: int, count: int) -> None:
        merit = math.log((count + 1) / 2) - np.log(np.arange(1, count + 1))
        self.successes = np.maximum(merit, 0) / np.maximum(merit, 0).sum()
        parents = 1 / (self.successes**2).sum()
        speed = 1.0 if n <= LARGEST_FULL_SHAPE else (n + 2) / 3  # a diagonal is learnt sooner
        self.path_rate = (parents + 2) / (n + parents + 5)
        self.path_gain = math.sqrt(self.path_rate * (2 - self.path_rate) * parents)
        self.trend_rate = speed * 2 / ((n + 1.3) ** 2 + parents)
        rate = speed * 2 * (parents - 1.75 + 1 / parents) / ((n + 2) ** 2 + parents)
        self.rate = min(1 - self.trend_rate, rate)
        # Limited so that the failures cannot flatten the shape in one generation.
        blame = min(1 + self.trend_rate / self.rate, 1 / (n * self.rate))
        self.failures = blame * np.minimum(merit, 0) / -np.minimum(merit, 0).sum()
        self.random_length = math.sqrt(n) * (1 - 1 / (4 * n) + 1 / (21 * n * n))
        self.unit = unit_shape(n)

    def learn(self, ranked: np.ndarray, path: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The direction to move in, the factor on the right of the shape, and the new ``path``.

        Args:
            ranked: ``[S, count, n]`` directions, the best first.
            path: ``[S, n]``, the fading sum of the directions taken. While they agree, the step grows.
        """
        direction = np.einsum("p,spi->si", self.successes, ranked)
        path = (1 - self.path_rate) * path + self.path_gain * direction
        lengths = np.einsum("spi,spi->sp", ranked, ranked)
        weights = self.rate * (self.successes + self.failures * ranked.shape[2] / (lengths + 1e-9))
        if self.unit.ndim == 2:
            trend = self.trend_rate * path[:, None] * path[..., None]
            spread = (ranked.mT * weights[:, None]) @ ranked + trend
        else:
            spread = np.einsum("sp,spi->si", weights, ranked * ranked) + self.trend_rate * path * path
        kept = 1 - (self.trend_rate + self.rate * (1 + self.failures.sum())) / 2
        excess = np.sqrt(np.einsum("si,si->s", path, path)) / self.random_length - 1
        growth = np.exp(np.minimum(self.path_rate / (1 + self.path_rate) * excess, 1.0))
        return direction, scaled(kept * self.unit + spread / 2, growth[:, None]), path


ranking_for = functools.cache(Ranking)
