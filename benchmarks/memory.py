"""Peak memory and first calls

Each side is a function that imports its libraries, and returns the work as a call. It runs in a fresh process.
"""

from __future__ import annotations

import json
from types import SimpleNamespace

import numpy as np

from benchmarks.harness import Row, duration, empty_cache, fresh_process, peak_megabytes, timed

RATES, START, RTOL = np.array([0.48, 0.025, 0.93, 0.028]), (35.0, 4.0), 1e-8
CANDIDATES, ROWS, PARTICLES = 100_000, 10**6, 10**6
RETURNS = np.random.default_rng(0).standard_normal((30, 1))


def slope(t, x, p):
    return [x[0] * (p[0] - p[1] * x[1]), x[1] * (p[3] * x[0] - p[2])]


def record(work):
    """The times, the measurements and the candidates."""
    rng, rows = np.random.default_rng(0), 21 if work == "population" else ROWS
    candidates = RATES * rng.uniform(0.7, 1.3, (CANDIDATES, 4)) if work == "population" else None
    return np.linspace(0, 20, rows), rng.uniform(5, 50, (rows, 2)), candidates


def ours(work):
    import torch

    import torchsysid as sysid

    class Predation(sysid.ODE):
        states = ("prey", "predator")

        def __init__(self):
            super().__init__()
            self.p = sysid.Parameter(RATES, bounds=(0, 2 * RATES))

        def initial(self):
            return torch.tensor(START)

        def forward(self, t, x):
            return slope(t, x, self.p)

    class Volatility(sysid.StateSpace):
        outputs = ("y",)

        def initial(self):
            return torch.distributions.Normal(0.0, 0.5)

        def transition(self, t, x):
            return torch.distributions.Normal(0.98 * x, 0.1)

        def observe(self, t, x):
            return torch.distributions.Normal(0, (x / 2).exp())

    def call():
        if work == "filter":
            data = sysid.Data({"y": RETURNS}, time=None)
            return sysid.particle_filter(Volatility(), data, particles=PARTICLES, seed=0).log_likelihood
        t, y, candidates = record(work)
        problem = sysid.Problem(Predation(), sysid.Data({"t": t, "prey": y[:, 0], "predator": y[:, 1]}))
        if work == "population":
            return problem.losses(candidates).mean()
        problem.loss().backward()
        return problem.model.p.grad[0]

    return call


def with_diffrax(work):
    from benchmarks.with_jax import diffrax, jax, jnp, solve

    def loss(p, t, y):
        return ((solve(slope, diffrax.Tsit5(), jnp.array(START), 0.0, t, p, RTOL, RTOL) - y) ** 2).sum()

    def call():
        t, y, candidates = record(work)
        if work == "population":
            return jax.jit(jax.vmap(loss, (0, None, None)))(candidates, t, y).mean()
        return jax.jit(jax.jacfwd(loss))(RATES, t, y)[0]

    return call


def with_scipy(work):
    import numba
    from scipy.integrate import odeint

    def call():
        (t, y, candidates), compiled = record(work), numba.njit(slope)

        def loss(p):
            return ((odeint(compiled, START, t, (p,), rtol=RTOL, atol=RTOL, tfirst=True) - y) ** 2).sum()

        if work == "population":  # its memory does not depend on their number, and all would take a minute
            return np.mean([loss(p) for p in candidates[:1000]])
        rises = np.array([loss(RATES + step) - loss(RATES - step) for step in np.diag(1e-4 * RATES)])
        return (rises / (2e-4 * RATES))[0]

    return call


def with_jax(work):
    from benchmarks.jax_filter import RESAMPLERS, jax, jax_filter, jnp

    pieces = (
        lambda key, n: 0.5 * jax.random.normal(key, (n,)),
        lambda key, x: 0.98 * x + 0.1 * jax.random.normal(key, x.shape),
        lambda x, y: jax.scipy.stats.norm.logpdf(y[0], 0, jnp.exp(x / 2)),
    )
    model = SimpleNamespace(in_jax=lambda _: pieces)
    return lambda: jax.jit(jax_filter(model, RETURNS, PARTICLES, RESAMPLERS[-1]))(jax.random.key(0), None)


def report(side, work):
    call = side(work)
    imported = peak_megabytes()
    seconds, value = timed(lambda: float(call()))
    print(json.dumps({"imported": imported, "peak": peak_megabytes(), "seconds": seconds, "value": value}))


def measured(side, work):
    _, printed = fresh_process(f"from benchmarks.memory import *; report({side.__name__}, {work!r})")
    return SimpleNamespace(**json.loads(printed.splitlines()[-1]))


def compare(title, work, peers):
    with empty_cache():
        cold, warm = measured(ours, work), measured(ours, work)
    for name, side in peers.items():
        peer = measured(side, work)
        note = f"{warm.peak:.0f} MB with the disk cache filled"
        note += f"; the imports take {cold.imported:.0f} against {peer.imported:.0f} MB"
        partly = (side, work) == (with_scipy, "population")
        note += "; SciPy scores 1,000" if partly else f"; result {cold.value:.5g} against {peer.value:.5g}"
        yield Row(f"peak memory: {title}", name, cold.peak, peer.peak, note=note, unit="MB")
        if not partly:
            note = f"{duration(warm.seconds)} with the disk cache filled"
            yield Row(f"first call, which compiles: {title}", name, cold.seconds, peer.seconds, note=note)


def run() -> list[Row]:
    solvers = {"diffrax": with_diffrax, "SciPy `odeint`, Numba": with_scipy}
    return [
        *compare(f"losses of {CANDIDATES:,} candidates", "population", solvers),
        *compare(f"a gradient over {ROWS:,} rows", "gradient", solvers),
        *compare(f"a filter of {PARTICLES:,} particles", "filter", {"JAX `lax.scan`": with_jax}),
    ]
