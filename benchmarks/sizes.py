"""Small and large inputs"""

from __future__ import annotations

import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial

import numba
import numpy as np
import torch
import torchdiffeq
from scipy.integrate import odeint
from scipy.optimize import least_squares

import torchsysid as sysid
from benchmarks.harness import (
    Row,
    accuracies,
    duration,
    empty_cache,
    fresh_process,
    loosest,
    side_by_side,
    timed,
)
from benchmarks.with_jax import diffrax, jax, jnp

xp = np  # each tool runs the slopes with its own array module in this place


def logistic(x, t, p):
    return p[0] * x * (1 - x / p[1])


def food_chain(x, t, p):
    growth, appetite = p[: len(x)], p[len(x) :]
    eaten = appetite * x * xp.roll(x, -1) / (1 + x)
    return growth * x * (1 - x) + 0.5 * eaten - xp.roll(eaten, 1)


def reacting_ring(x, t, p):
    return p[0] * (xp.roll(x, 1) - 2 * x + xp.roll(x, -1)) + p[1] * x * (1 - x)


def hybrid(x, t, p):
    """Decay, and a network with one hidden layer."""
    units = len(p) // 4
    hidden = xp.tanh((p[: 2 * units].reshape(units, 2) - 1) @ x)
    return (p[2 * units :].reshape(2, units) - 1) @ hidden * (4 / units**0.5) - 0.3 * x


@dataclass(frozen=True)
class Case:
    name: str
    slope: Callable
    start: np.ndarray
    truth: np.ndarray
    rows: int = 21
    stiff: bool = False

    def slope_in(self, module):
        return types.FunctionType(self.slope.__code__, {"xp": module})

    @cached_property
    def times(self):
        return np.linspace(0, 10, self.rows)

    @cached_property
    def compiled(self):
        return numba.njit(self.slope)

    def with_scipy(self, p, rtol):
        return odeint(self.compiled, self.start, self.times, (p,), rtol=rtol, atol=rtol / 100, mxstep=10**5)

    def with_diffrax(self, p, rtol, times, adjoint):
        term, slope = diffrax.ODETerm, self.slope_in(jnp)
        return diffrax.diffeqsolve(
            term(lambda t, x, p: slope(x, t, p)),
            diffrax.Kvaerno5() if self.stiff else diffrax.Tsit5(),
            *(0, 10, None, self.start, p),
            saveat=diffrax.SaveAt(ts=times),
            stepsize_controller=diffrax.PIDController(rtol, rtol / 100),
            adjoint=adjoint,
            throw=False,
        ).ys

    @cached_property
    def measured(self):
        exact = self.with_scipy(self.truth, 1e-12)
        return exact + 0.01 * np.random.default_rng(0).standard_normal(exact.shape)

    def data(self):
        return sysid.Data({"t": self.times} | {f"x{i}": column for i, column in enumerate(self.measured.T)})


class Model(sysid.ODE):
    def __init__(self, case, value=None, labels=None):
        super().__init__()
        self.states = tuple(f"x{i}" for i in range(len(case.start)))
        self.slope, self.start = case.slope_in(torch), torch.from_numpy(case.start)
        self.p = sysid.Parameter(value, bounds=(case.truth / 5, 4 * case.truth), per_experiment=labels)

    def initial(self):
        return self.start

    def forward(self, t, x):
        return self.slope(x, t, self.p)


def chain(n):
    rng = np.random.default_rng(n)
    return Case(
        f"{n} states, {2 * n} parameters", food_chain, rng.uniform(0.1, 1, n), rng.uniform(0.5, 1.5, 2 * n)
    )


def ring(n):
    start = 0.1 + 0.1 * np.sin(2 * np.pi * np.arange(n) / n)
    return Case(f"{n} stiff states, 2 parameters", reacting_ring, start, np.array([2000.0, 0.5]), stiff=True)


def network(weights):
    truth = np.random.default_rng(0).uniform(0.3, 1.7, weights)
    return Case(f"a network of {weights:,} weights", hybrid, np.ones(2), truth)


ONE = Case("1 state, 10 rows", logistic, np.array([0.1]), np.array([0.8, 2.0]), 10)
HYBRID = network(64)
LONG = Case("1 state, a million rows", logistic, np.array([0.1]), np.array([0.8, 2.0]), 10**6)


def error(values, truth):
    return float(np.abs(np.asarray(values) - truth).max() / np.abs(truth).max())


def race(work, ours, truth, peers):
    """``peers`` maps a name to ``call(rtol)``. The fastest one at our accuracy counts."""
    first, values = timed(ours)
    rtols = {
        name: loosest(lambda r, call=call: error(call(r), truth), error(values, truth))
        for name, call in peers.items()
    }
    seconds, *theirs = side_by_side(
        ours, *(partial(peers[name], rtol) for name, rtol in rtols.items()), seconds=0.5
    )
    fastest, name = min(zip(theirs, peers, strict=True))
    return Row(
        work,
        name,
        seconds,
        fastest,
        2,
        accuracies(error(values, truth), error(peers[name](rtols[name]), truth), first),
    )


def simulation(case):
    model, times = Model(case, case.truth), jnp.asarray(case.times)
    jitted = jax.jit(partial(case.with_diffrax, adjoint=diffrax.ForwardMode()))
    peers = {
        "SciPy `odeint`, Numba": partial(case.with_scipy, case.truth),
        "diffrax": lambda r: np.asarray(jitted(case.truth, r, times)),
    }
    ours = lambda: sysid.simulate(model, case.times).to_numpy()[:, 1:]  # noqa: E731
    return race(f"`simulate`: {case.name}", ours, case.with_scipy(case.truth, 1e-13), peers)


def by_differences(case, point, rtol):
    steps = np.diag(1e-4 * point)
    up, down = (
        [((case.with_scipy(point + s, rtol) - case.measured) ** 2).sum() for s in sign * steps]
        for sign in (1, -1)
    )
    return (np.array(up) - down) / (2e-4 * point)


def gradient(case):
    point, record = 1.1 * case.truth, (jnp.asarray(case.times), jnp.asarray(case.measured))
    problem = sysid.Problem(Model(case, point), case.data())

    def loss(adjoint, p, rtol, times, measured):
        return ((case.with_diffrax(p, rtol, times, adjoint) - measured) ** 2).sum()

    def ours():
        problem.closure()()
        return problem.model.p.grad.numpy()

    forward, reverse = (
        partial(loss, diffrax.ForwardMode()),
        partial(loss, diffrax.RecursiveCheckpointAdjoint()),
    )
    jitted = jax.jit(jax.jacfwd(forward) if len(point) < 10 else jax.grad(reverse))
    peer = {"diffrax": lambda rtol: np.asarray(jitted(point, rtol, *record))}
    if case.stiff:  # diffrax runs out of steps before it reaches our accuracy
        peer = {"SciPy `odeint`, Numba, central differences": partial(by_differences, case, point)}
    return race(f"loss and gradient: {case.name}", ours, next(iter(peer.values()))(1e-13), peer)


def on_the_torch_engine(case):
    model, times = Model(case, 1.1 * case.truth), torch.from_numpy(case.times)
    closure = sysid.Problem(model, case.data(), engine="torch").closure()

    def ours():
        closure()
        return model.p.grad.numpy()

    def theirs(rtol):
        path = torchdiffeq.odeint(model, model.start, times, rtol=rtol, atol=rtol / 100)
        return torch.autograd.grad((path - torch.from_numpy(case.measured)).square().sum(), model.p)[
            0
        ].numpy()

    return race(
        f"loss and gradient on the torch engine: {case.name}", ours, theirs(1e-12), {"torchdiffeq": theirs}
    )


def with_least_squares(case, measured):
    def residuals(p):
        return (case.with_scipy(p, 1e-8) - measured).ravel()

    low, high = case.truth / 5, 4 * case.truth
    return (
        2 * least_squares(residuals, (low + high) / 2, bounds=(low, high), diff_step=1e-4, x_scale="jac").cost
    )


def local_fit(case, experiments=1):
    records = case.measured + 0.01 * np.random.default_rng(1).standard_normal(
        (experiments, *case.measured.shape)
    )
    columns = {f"x{i}": records[..., i].ravel() for i in range(len(case.start))}
    data = sysid.Data(
        columns
        | {"t": np.tile(case.times, experiments), "experiment": np.arange(experiments).repeat(case.rows)}
    )
    labels = data.experiments if experiments > 1 else None
    ours = lambda: sysid.fit(Model(case, labels=labels), data, method="local").loss  # noqa: E731
    theirs = lambda: sum(with_least_squares(case, record) for record in records)  # noqa: E731
    (first, loss), their_loss = timed(ours), theirs()
    work = f"local fit: {case.name}" + f", {experiments:,} experiments with their own parameters" * (
        experiments > 1
    )
    note = f"SSE {loss:.6g} against {their_loss:.6g}; our first call {duration(first)}"
    return Row(work, "SciPy `least_squares`, Numba", *side_by_side(ours, theirs, rounds=2), 2, note)


def importing():
    codes = ("import torchsysid", "import diffrax, optimistix", "import torchdiffeq")
    ours, *theirs = side_by_side(*(partial(fresh_process, code) for code in codes))
    return Row(
        "import, in a fresh process",
        "diffrax and optimistix",
        ours,
        theirs[0],
        2,
        f"torchdiffeq takes {duration(theirs[1])}",
    )


def rows() -> Iterator[Row]:
    yield from map(simulation, (ONE, LONG, chain(10), chain(100), ring(10), ring(100), HYBRID))
    yield from map(gradient, (ONE, LONG, chain(10), chain(100), ring(100), HYBRID, network(1024)))
    yield from map(on_the_torch_engine, (chain(10), network(65_536)))
    yield from map(local_fit, (ONE, LONG, chain(10), chain(100), ring(100)))
    yield local_fit(ONE, 1000)
    yield importing()


def run() -> list[Row]:
    with empty_cache():
        return list(rows())
