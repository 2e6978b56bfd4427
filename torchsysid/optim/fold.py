"""A smooth map from all of space onto the unit box, so that a search need not know of bounds."""

from __future__ import annotations

import numpy as np

MARGIN = 0.02


class Fold:
    """The identity inside the box, a parabola within ``MARGIN`` of a limit, and a mirror beyond it.

    An optimum on a bound becomes an ordinary smooth minimum, and values close to a bound are resolved
    as their square roots are. ``lower`` and ``upper`` are ``[n]`` unit limits and may be infinite.
    """

    def __init__(self, lower: np.ndarray, upper: np.ndarray) -> None:
        self.lower, self.upper = lower, upper
        self.closed = np.isfinite(upper - lower)
        self.bends = lower + MARGIN, upper - MARGIN

    def __call__(self, free: np.ndarray) -> np.ndarray:
        """``[..., n]`` free coordinates -> unit coordinates."""
        if not ((free < self.bends[0]) | (free > self.bends[1])).any():
            return free.copy()
        first, last = self.lower - MARGIN, self.upper + MARGIN
        outside = (free < first) | (free > last)
        if outside.any():
            mirror = np.where(np.isfinite(first), first, last)
            period = 2 * (last - first)
            depth = np.abs(free - mirror) % period
            inward = np.where(np.isfinite(first), 1.0, -1.0) * np.minimum(depth, period - depth)
            free = np.where(outside, mirror + inward, free)
        below = np.maximum(self.bends[0] - free, 0)
        above = np.maximum(free - self.bends[1], 0)
        unit = free + (below * below - above * above) / (4 * MARGIN)
        return np.minimum(np.maximum(unit, self.lower), self.upper)

    def inverse(self, unit: np.ndarray) -> np.ndarray:
        """The free coordinates that lie before the mirrors."""
        below, above = np.clip(unit - self.lower, 0, MARGIN), np.clip(self.upper - unit, 0, MARGIN)
        return unit - (np.sqrt(below) - MARGIN**0.5) ** 2 + (np.sqrt(above) - MARGIN**0.5) ** 2
