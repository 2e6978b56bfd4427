"""The small reference problems without torch, for SciPy with Numba and for JAX."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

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


def initial_state(start, p):
    """The entries of ``start``, where those that are ``None`` are fitted: they are the last of ``p``."""
    fitted = iter(range(len(p) - start.count(None), len(p)))
    return [p[next(fitted)] if value is None else value for value in start]


@dataclass(frozen=True)
class Task:
    """A least-squares fit of the first states to ``y``, from ``starts`` in the unit box."""

    slope: Callable
    start: tuple
    t0: float
    t: np.ndarray
    y: np.ndarray
    bounds: np.ndarray
    starts: np.ndarray
    sd: np.ndarray | float = 1.0
    rtol: float = 1e-7

    @cached_property
    def atol(self):
        return self.rtol * np.abs(self.y).max(axis=0).min() / 100

    @cached_property
    def log(self):
        """The entries that torchsysid searches on the log scale."""
        return (self.bounds[0] > 0) & (self.bounds[1] >= 100 * self.bounds[0])

    @cached_property
    def ends(self):
        return np.log(self.bounds, out=self.bounds.copy(), where=self.log)

    def physical(self, xp, unit):
        scaled = self.ends[0] + unit * (self.ends[1] - self.ends[0])
        return xp.where(self.log, xp.exp(scaled * self.log), scaled)

    def unit(self, p):
        return (np.log(p, out=p.copy(), where=self.log) - self.ends[0]) / (self.ends[1] - self.ends[0])

    def initial(self, xp, p):
        return xp.array(initial_state(self.start, p), dtype=float)

    def errors(self, x):
        return (x[:, : self.y.shape[1]] - self.y) / self.sd
