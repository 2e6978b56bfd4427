"""Many particle filters on a GPU"""

from __future__ import annotations

import os
from unittest import SkipTest

import torch

import torchsysid as sysid
from benchmarks.harness import Row, duration, empty_cache, side_by_side, timed

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

from benchmarks.jax_filter import RESAMPLERS, jax_filter
from benchmarks.plain_filters import Tracking, Volatility, jax, jnp, measurements

FILTERS, PARTICLES, ROWS = 1024, 1000, 500


def compare(model, states):
    data, y = measurements(model, ROWS)
    problem = sysid.Problem(model.cuda(), data, particles=PARTICLES, seed=0, engine="compiled")
    spread = torch.linspace(0.95, 1, FILTERS, dtype=torch.float64, device="cuda")
    theta = spread[:, None] * torch.stack(list(model.parameters())).detach()
    keys, p = jax.random.split(jax.random.key(0), FILTERS), jnp.array(theta.cpu().numpy())

    def ours():
        return -problem.losses(theta).mean().item()

    def scanned(parents):
        compiled = jax.jit(jax.vmap(jax_filter(model, y, PARTICLES, parents)))
        return lambda: float(compiled(keys, p).mean())

    (first, value), peers = timed(ours), list(map(scanned, RESAMPLERS))
    seconds, *theirs = side_by_side(ours, *peers)
    work = f"{FILTERS:,} filters of {PARTICLES:,} particles, {states}, {ROWS} rows"
    note = f"mean log-likelihood {value:.2f} against {peers[0]():.2f}; our first call {duration(first)}"
    return Row(
        work, "JAX lax.scan under vmap", seconds, min(theirs), 2, f"{note}; {torch.cuda.get_device_name()}"
    )


def run() -> list[Row]:
    if not torch.cuda.is_available() or jax.default_backend() != "gpu":
        raise SkipTest("torch and JAX need a GPU")
    with empty_cache():
        return [compare(Volatility(), "volatility, 1 state"), compare(Tracking(), "tracking, 4 states")]
