"""Learn where to go, and the shape of the search, from a quadratic through a generation's losses.

Everything is in a searcher's own coordinates, in which its directions are standard normal.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

REACHES = np.array([1.0, 3.0, 9.0, 27.0])  # the longest move that each proposal may make along an axis


def coefficients(n: int) -> int:
    """How many numbers make a quadratic in ``n`` entries."""
    return (n + 1) * (n + 2) // 2


class Quadratic(NamedTuple):
    """One quadratic for each of S searchers."""

    gradient: np.ndarray  # [S, n]
    hessian: np.ndarray  # [S, n, n]
    error: np.ndarray  # [S], the typical residual near the best points

    @classmethod
    def through(cls, directions: np.ndarray, excess: np.ndarray, spread: np.ndarray) -> Quadratic:
        """Fit the ``[S, P]`` losses above the best, which may be infinite. ``spread`` is a typical one."""
        searchers, count, n = directions.shape
        first, second, position = _pairs(n)
        relative = np.minimum(excess / spread[:, None], 1e12)
        # Losses span decades, and only the low ones matter.
        weights = ((1 + relative) ** -1.5)[..., None]
        padded = np.concatenate([np.ones((searchers, count, 1)), directions], axis=2)
        design, target = (padded * weights)[..., first] * padded[..., second], relative[..., None] * weights
        solution = np.linalg.solve(design.mT @ design + 1e-12 * _eye(len(first)), design.mT @ target)
        residual = (design @ solution - target)[..., 0]
        error = np.sqrt(np.einsum("sp,sp->s", residual, residual) / (count - len(first)))
        terms = solution[:, position, 0] * spread[:, None, None]
        return cls(terms[:, 0, 1:], terms[:, 1:, 1:] * (1 + _eye(n)), error * spread)

    def proposals(self) -> tuple[np.ndarray, np.ndarray]:
        """Moves toward the minimum, and for each the factor on the right of the shape that suits it.

        Returns ``[S, R, n]`` directions and ``[S, R, n, n]`` factors, one for each of ``REACHES``.
        """
        curvature, axes = np.linalg.eigh(self.hessian)
        curvature = (np.abs(curvature) + 1e-6 * self.error[:, None] + 1e-300)[:, None]
        slope = self.gradient[:, None] @ axes
        moves = -slope / np.maximum(curvature, np.abs(slope) / REACHES[:, None])
        progress = -(moves * (slope + curvature * moves / 2)).sum(2, keepdims=True)
        # The next generation covers the region in which this quadratic cannot tell the points apart.
        doubt = 0.2 * self.error[:, None, None] + 0.03 * progress
        widths = np.sqrt(np.minimum(np.maximum(doubt / curvature, 0.02), 4.0))
        return moves @ axes.mT, axes[:, None] * widths[:, :, None]


_eye = functools.cache(np.eye)


@functools.cache
def _pairs(n: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The two factors of each term among (1, z1, ..., zn), and each pair's place in that list."""
    first, second = np.triu_indices(n + 1)
    position = np.empty((n + 1, n + 1), dtype=int)
    position[first, second] = position[second, first] = np.arange(len(first))
    return first, second, position
