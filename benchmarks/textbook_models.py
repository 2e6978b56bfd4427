"""Textbook models with a known truth and wide bounds. The measured states come first."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Textbook:
    """``slope(xp, t, x, p)`` serves every tool: ``xp`` is its array module."""

    slope: Callable
    start: tuple  # None where it is fitted
    measured: int
    times: np.ndarray
    parameters: tuple  # (truth, lower, upper) for each


MODELS: dict[str, Textbook] = {}


def model(name, start, measured, times, *parameters):
    def register(slope):
        MODELS[name] = Textbook(slope, start, measured, times, parameters)
        return slope

    return register


def until(end, rows):
    return np.linspace(0, end, rows + 1)[1:]


@model("van der Pol", (None, None), 1, until(40, 200), (3, 0.01, 20), (1.3, 0.1, 20), (1, -5, 5), (0, -5, 5))
def van_der_pol(xp, t, x, p):
    return x[1], p[0] * (1 - x[0] ** 2) * x[1] - p[1] * x[0]


@model(
    "a spring, 40 periods",
    (None, None),
    1,
    until(20, 400),
    (160, 1, 1e4),
    (0.1, 1e-3, 10),
    (1, -3, 3),
    (2, -30, 30),
)
def spring(xp, t, x, p):
    return x[1], -p[0] * x[0] - p[1] * x[1]


@model(
    "a pendulum forced at an unknown frequency",
    (1.0, 0.0),
    1,
    until(30, 150),
    (4, 0.1, 50),
    (0.3, 0.01, 5),
    (1.2, 0, 5),
    (2.7, 0.1, 10),
)
def pendulum(xp, t, x, p):
    return x[1], p[2] * xp.cos(p[3] * t) - p[0] * xp.sin(x[0]) - p[1] * x[1]


@model("FitzHugh-Nagumo", (-1.0, 1.0), 1, until(40, 200), (0.2, -1, 2), (0.2, -1, 2), (3, 0.1, 20))
def fitzhugh_nagumo(xp, t, x, p):
    return p[2] * (x[0] - x[0] ** 3 / 3 + x[1]), -(x[0] - p[0] + p[1] * x[1]) / p[2]


@model("Brusselator", (None, None), 2, until(30, 60), (1, 0.01, 10), (3, 0.01, 10), (1.5, 0, 5), (3, 0, 5))
def brusselator(xp, t, x, p):
    return p[0] + x[0] ** 2 * x[1] - (p[1] + 1) * x[0], p[1] * x[0] - x[0] ** 2 * x[1]


@model(
    "Goodwin's oscillator",
    (0.1, 0.2, 2.5),
    2,
    until(200, 50),
    (3.5, 0.1, 100),
    (0.1, 1e-3, 1),
    (0.15, 1e-3, 1),
    (0.1, 1e-3, 1),
    (11, 1, 15),
)
def goodwin(xp, t, x, p):
    return p[0] / (1 + x[2] ** p[4]) - p[1] * x[0], p[2] * x[0] - p[1] * x[1], p[3] * x[1] - p[1] * x[2]


@model(
    "Rössler, chaotic",
    (None, None, None),
    3,
    until(100, 400),
    (0.2, 0, 1),
    (0.2, 0, 2),
    (5.7, 1, 20),
    (1, -10, 10),
    (-5, -10, 10),
    (0.1, 0, 10),
)
def rossler(xp, t, x, p):
    return -x[1] - x[2], x[0] + p[0] * x[1], p[1] + x[2] * (x[0] - p[2])


@model(
    "Oregonator, stiff",
    (1.0, 2.0, 3.0),
    3,
    until(360, 120),
    (77.27, 10, 1000),
    (8.375e-6, 1e-7, 1e-3),
    (0.161, 0.01, 1),
)
def oregonator(xp, t, x, p):
    first = p[0] * (x[1] + x[0] * (1 - p[1] * x[0] - x[1]))
    return first, (x[2] - (1 + x[0]) * x[1]) / p[0], p[2] * (x[0] - x[2])


@model(
    "SEIR in a population of 1e7",
    (None, 0.0, 1e7),
    1,
    until(180, 60),
    (6e-8, 1e-10, 1e-5),
    (0.25, 0.01, 2),
    (0.2, 0.01, 2),
    (20, 1, 1e4),
)
def seir(xp, t, x, p):
    new = p[0] * x[2] * x[0]
    return p[1] * x[1] - p[2] * x[0], new - p[1] * x[1], -new


@model(
    "viral dynamics",
    (10.0, 4e8, 0.0),
    1,
    until(8, 32),
    (2.7e-5, 1e-8, 1e-2),
    (4, 0.1, 50),
    (1.2e-2, 1e-5, 10),
    (3, 0.1, 50),
)
def virus(xp, t, x, p):
    infection = p[0] * x[1] * x[0]
    return p[2] * x[2] - p[3] * x[0], -infection, infection - p[1] * x[2]


@model(
    "two compartments with saturable elimination",
    (50.0, 0.0),
    1,
    np.geomspace(0.05, 48, 20),
    (8, 1e-2, 1e3),
    (5, 1e-2, 1e3),
    (1.2, 1e-3, 100),
    (0.4, 1e-3, 100),
)
def saturable(xp, t, x, p):
    exchange = p[2] * x[0] - p[3] * x[1]
    return -p[0] * x[0] / (p[1] + x[0]) - exchange, exchange


@model(
    "an enzyme in mol/L",
    (0.0, 0.0, 1e-6),
    2,
    np.geomspace(1e-3, 1e3, 30),
    (1e7, 1e3, 1e10),
    (5, 1e-3, 1e4),
    (0.8, 1e-3, 1e4),
)
def enzyme(xp, t, x, p):
    binding = p[0] * (1e-8 - x[1]) * x[2] - p[1] * x[1]
    return p[2] * x[1], binding - p[2] * x[1], -binding


@model(
    "Monod growth",
    (None, 10.0),
    2,
    until(16, 32),
    (0.5, 0.01, 5),
    (0.7, 1e-3, 100),
    (0.45, 0.01, 2),
    (0.05, 1e-3, 1),
)
def monod(xp, t, x, p):
    growth = p[0] * x[0] * x[1] / (p[1] + x[1])
    return growth, -growth / p[2]


@model("Arrhenius under a heating ramp", (1.0,), 1, until(3000, 60), (1e10, 1e3, 1e18), (1.2e5, 2e4, 3e5))
def arrhenius(xp, t, x, p):
    return (-p[0] * xp.exp(-p[1] / (8.314 * (350 + t / 15))) * x[0],)


@model(
    "a diode and capacitor, in nanoseconds",
    (0.7,),
    1,
    until(2e-7, 50),
    (1e-14, 1e-18, 1e-9),
    (2e-11, 1e-14, 1e-8),
    (5e3, 10, 1e6),
)
def diode(xp, t, x, p):
    return (-(p[0] * (xp.exp(x[0] / 0.026) - 1) + x[0] / p[2]) / p[1],)


@model(
    "an infusion of unknown start and end",
    (0.0,),
    1,
    until(48, 48),
    (5, 0.1, 100),
    (0.2, 0.01, 5),
    (14.3, 0, 48),
    (6.4, 0.5, 24),
)
def infusion(xp, t, x, p):
    return (p[0] * ((t > p[2]) & (t < p[2] + p[3])) - p[1] * x[0],)
