"""Losses of ODE models"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
import torchdiffeq
from scipy.integrate import odeint

import torchsysid as sysid
from benchmarks.harness import Row, accuracies, empty_cache, loosest, relative_error, side_by_side, timed
from benchmarks.with_jax import diffrax, jax, jnp, solve

CANDIDATES, CHECKED = 4096, 256


def predator_prey(xp, t, x, p):
    return [x[0] * (p[0] - p[1] * x[1]), x[1] * (p[3] * x[0] - p[2])]


def forced_pendulum(xp, t, x, p):
    return [x[1], p[2] * xp.sin(p[3] * t) - p[0] * xp.sin(x[0]) - p[1] * x[1]]


def arrhenius_reactor(xp, t, x, p):
    first, second = p[0] * xp.exp(-p[1] / x[2]) * x[0], p[2] * xp.exp(-p[3] / x[2]) * x[1]
    return [1 - x[0] - first, first - second - x[1], 1 - x[2] + 0.4 * first + 0.2 * second]


def pinene(xp, t, x, p):
    third = p[1] * x[0] - (p[2] + p[3]) * x[2] + p[4] * x[4]
    return [-(p[0] + p[1]) * x[0], p[0] * x[0], third, p[2] * x[2], p[3] * x[2] - p[4] * x[4]]


def oscillator_ring(xp, t, x, p):
    pull = [xp.sin(x[(i + 1) % 10] - x[i]) for i in range(10)]
    return [p[0] + p[1] * i + p[2] * (pull[i] - pull[i - 1]) for i in range(10)]


def enzyme_chain(xp, t, x, p):
    flow = [p[0] / (1 + x[9] ** 2)] + [p[1] * x[i] / (p[2] + x[i]) for i in range(10)]
    return [flow[i] - flow[i + 1] for i in range(10)]


@dataclass(frozen=True)
class Case:
    """``slope(xp, t, x, p)`` serves every tool: ``xp`` is its array module."""

    name: str
    slope: Callable
    start: tuple
    rates: tuple
    end: float

    def record(self):
        """21 times, and the states there with 5% noise."""
        t = np.linspace(0, self.end, 21)
        x = odeint(lambda x, t: self.slope(np, t, x, self.rates), self.start, t)
        return t, x * (1 + 0.05 * np.random.default_rng(0).standard_normal(x.shape))

    def candidates(self):
        return self.rates * np.random.default_rng(1).uniform(0.7, 1.3, (CANDIDATES, len(self.rates)))

    def problem(self):
        model, (t, y) = Model(self), self.record()
        return sysid.Problem(model, sysid.Data(dict(zip(model.states, y.T, strict=True), t=t)))


CASES = [
    Case("predator and prey, 2 states", predator_prey, (35.0, 4.0), (0.48, 0.025, 0.93, 0.028), 20),
    Case("forced pendulum, 2 states, `sin`", forced_pendulum, (1.0, 0.0), (4.0, 0.5, 0.8, 1.1), 10),
    Case("reactor, 3 states, `exp`", arrhenius_reactor, (1.0, 0.0, 1.0), (50.0, 4.0, 20.0, 4.0), 5),
    Case("pinene, 5 states", pinene, (100.0, 0, 0, 0, 0), (5.9e-5, 3e-5, 2e-5, 2.7e-4, 4e-5), 36420),
    Case("enzyme chain, 10 states", enzyme_chain, (0.1,) * 10, (1.0, 2.0, 1.0), 20),
    Case("oscillator ring, 10 states, `sin`", oscillator_ring, (0.0, 1.0) * 5, (1.0, 0.2, 1.0), 10),
]


class Model(sysid.ODE):
    def __init__(self, case):
        super().__init__()
        self.states = tuple(f"x{i}" for i in range(len(case.start)))
        self.slope, self.start = case.slope, torch.tensor(case.start, dtype=torch.float64)
        self.p = sysid.Parameter(case.rates, bounds=(0, 2 * np.array(case.rates)))

    def initial(self):
        return self.start

    def forward(self, t, x):
        return torch.stack(self.slope(torch, t, x.unbind(), self.p.unbind()))


def diffrax_losses(case, solver):
    """``losses(theta, rtol)``, compiled once for all tolerances."""
    (t, y), start = case.record(), jnp.array(case.start)

    def loss(p, rtol):
        x = solve(partial(case.slope, jnp), solver, start, t[0], t, p, rtol, rtol * np.abs(y).max() / 100)
        return ((x - y) ** 2).sum()

    compiled = jax.jit(jax.vmap(loss, in_axes=(0, None)))
    return lambda theta, rtol: np.asarray(compiled(theta, rtol))


def population(case):
    theta, problem = case.candidates(), case.problem()
    ours = partial(problem.losses, torch.from_numpy(theta))
    first, losses = timed(ours)
    solvers = {name: diffrax_losses(case, getattr(diffrax, name)()) for name in ("Tsit5", "Dopri8")}
    truth = solvers["Dopri8"](theta[:CHECKED], 1e-14)
    error = relative_error(losses[:CHECKED], truth)

    def their_error(peer, rtol):
        return relative_error(peer(theta[:CHECKED], rtol), truth)

    rtols = {name: loosest(partial(their_error, peer), error) for name, peer in solvers.items()}
    seconds, *theirs = side_by_side(ours, *(partial(solvers[name], theta, rtols[name]) for name in solvers))
    fastest, name = min(zip(theirs, solvers, strict=True))
    note = accuracies(error, their_error(solvers[name], rtols[name]), first)
    return Row(f"4,096 candidates: {case.name}", f"diffrax {name}, jit and vmap", seconds, fastest, 10, note)


def single(case):
    problem, model, (t, y) = case.problem(), Model(case), map(torch.from_numpy, case.record())

    def theirs(rtol):
        x = torchdiffeq.odeint(model, model.initial(), t, rtol=rtol, atol=rtol * y.abs().max().item() / 100)
        return ((x - y) ** 2).sum()

    with torch.no_grad():
        truth = theirs(1e-13)
        first, loss = timed(problem.loss)
        error = relative_error(loss, truth)
        rtol = loosest(lambda rtol: relative_error(theirs(rtol), truth), error)
        their_error = relative_error(theirs(rtol), truth)
        seconds = side_by_side(problem.loss, partial(theirs, rtol))
    yield Row(f"one loss: {case.name}", "torchdiffeq", *seconds, 50, accuracies(error, their_error, first))
    first, _ = timed(lambda: problem.loss().backward())
    seconds = side_by_side(lambda: problem.loss().backward(), lambda: theirs(rtol).backward())
    note = accuracies(error, their_error, first)
    yield Row(f"one loss and `backward()`: {case.name}", "torchdiffeq", *seconds, 50, note)


def run() -> list[Row]:
    with empty_cache():
        return [*map(population, CASES), *(row for case in CASES[::2] for row in single(case))]
