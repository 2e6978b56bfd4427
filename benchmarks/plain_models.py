"""The small reference problems without torch, for SciPy with Numba and for JAX."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np


def irreversible_chain(t, x, p):
    return -p[0] * x[0], p[0] * x[0] - p[1] * x[1]


def reversible_chain(t, x, p):
    first, second = p[0] * x[0] - p[1] * x[1], p[2] * x[1] - p[3] * x[2]
    return -first, first - second, second


def gasoil(t, x, p):
    return -(p[0] + p[2]) * x[0] ** 2, p[0] * x[0] ** 2 - p[1] * x[1]


def bellman(t, x, p):
    return (p[0] * (126.2 - x[0]) * (91.9 - x[0]) ** 2 - p[1] * x[0] ** 2,)


def methanol(t, x, p):
    share = p[0] * x[0] / ((p[1] + p[4]) * x[0] + x[1])
    first = share * x[1] - (2 * p[0] + p[2] + p[3]) * x[0]
    return first, share * (p[1] * x[0] - x[1]) + p[2] * x[0], share * (x[1] + p[4] * x[0]) + p[3] * x[0]


def lotka_volterra(t, x, p):
    return p[0] * x[0] * (1 - x[1]), p[1] * x[1] * (x[0] - 1)


def pinene(t, x, p):
    third = p[1] * x[0] - (p[2] + p[3]) * x[2] + p[4] * x[4]
    return -(p[0] + p[1]) * x[0], p[0] * x[0], third, p[2] * x[2], p[3] * x[2] - p[4] * x[4]


def lynx_hare(t, x, p):
    return x[0] * (p[0] - p[1] * x[1]), x[1] * (p[3] * x[0] - p[2])


@dataclass(frozen=True)
class Task:
    """A least-squares fit from ``starts`` in the unit box. With no ``start``, the last entries are it."""

    slope: Callable
    start: tuple | None
    t0: float
    t: np.ndarray
    y: np.ndarray
    bounds: np.ndarray
    log: np.ndarray
    starts: np.ndarray
    rtol: float = 1e-7

    @property
    def atol(self):
        return self.rtol * np.abs(self.y).max() / 100

    def physical(self, xp, unit):
        lower, upper = self.bounds
        ratio = np.divide(upper, lower, out=np.ones(len(lower)), where=self.log)
        return xp.where(self.log, lower * ratio**unit, lower + unit * (upper - lower))

    def initial(self, xp, p):
        return p[-self.y.shape[1] :] if self.start is None else xp.array(self.start, dtype=float)
