"""One particle filter.

All sides run a bootstrap filter in float64, and resample systematically below half the particles. Ours is
the whole public call, which checks the model for changes and also returns the means and sample sizes. The
peers compute the likelihood alone.
"""

from __future__ import annotations

from functools import partial

import jax
import numpy as np

import torchsysid as sysid
from benchmarks.harness import Row, duration, empty_cache, side_by_side, timed
from benchmarks.jax_filter import RESAMPLERS, jax_filter
from benchmarks.plain_filters import Cascade, Tracking, Volatility, measurements


def with_particles(model, p, y, count):
    import particles
    from particles.state_space_models import Bootstrap

    fk = Bootstrap(ssm=model.in_particles(p), data=y)
    smc = particles.SMC(fk=fk, N=count, resampling="systematic", ESSrmin=0.5, collect="off")
    smc.run()
    return smc.logLt


def compare(model, states, count, rows):
    data, y = measurements(model, rows)
    p = np.array([parameter.item() for parameter in model.parameters()])

    def ours():
        return sysid.particle_filter(
            model, data, particles=count, seed=0, engine="compiled"
        ).log_likelihood.item()

    def scanned(parents):
        compiled, key = jax.jit(jax_filter(model, y, count, parents)), jax.random.key(0)
        return lambda: float(compiled(key, p))

    first, value = timed(ours)
    peers = [*map(scanned, RESAMPLERS), partial(with_particles, model, p, y, count)]
    seconds, *scans, theirs = side_by_side(ours, *peers, seconds=1.5)
    work = f"{states}, {count:,} particles, {rows} rows"
    each = f"{seconds / count / rows * 1e9:.1f} ns a particle and row; our first call {duration(first)}"
    return [
        Row(
            work,
            "JAX lax.scan",
            seconds,
            min(scans),
            3,
            f"log-likelihood {value:.1f} against {peers[0]():.1f}; {each}",
        ),
        Row(work, "particles", seconds, theirs, 5, f"log-likelihood {value:.1f} against {peers[-1]():.1f}"),
    ]


def run() -> list[Row]:
    with empty_cache():
        return [
            row
            for model, states in ((Volatility(), "volatility, 1 state"), (Tracking(), "tracking, 4 states"))
            for count, rows in ((1000, 500), (100_000, 100))
            for row in compare(model, states, count, rows)
        ] + compare(Cascade(), "cascade, 10 states", 10_000, 100)
