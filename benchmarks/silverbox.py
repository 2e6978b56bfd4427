"""A long record with an input: the Silverbox"""

from __future__ import annotations

from functools import partial

import numpy as np
import torch
from scipy.interpolate import CubicSpline

import torchsysid as sysid
from benchmarks.harness import Row, accuracies, empty_cache, relative_error, side_by_side, timed, warm
from benchmarks.with_jax import diffrax, jax, jnp
from tests.problems import REAL

SILVERBOX = REAL["silverbox"]


def diffrax_loss(data, solver, substeps):
    """A fixed number of steps in each row: no controller to pay for, and no step across a knot."""
    t, y = data.times, data.column("y")
    spline, period = jnp.array(CubicSpline(t, data.column("u")).c.T), t[-1] / (len(t) - 1)
    knots = jnp.array(t)  # evenly spaced but for rounding, so a division finds the row

    def slope(time, x, p):
        row = jnp.minimum((time / period).astype(int), len(spline) - 1)
        c, since = spline[row], time - knots[row]
        u = ((c[0] * since + c[1]) * since + c[2]) * since + c[3]
        return jnp.stack([x[1], p["b"] * (u - p["u0"]) - p["c"] * x[1] - p["a"] * x[0] - p["k3"] * x[0] ** 3])

    @jax.jit
    def loss(p):
        steps = diffrax.StepTo(np.interp(np.arange((len(t) - 1) * substeps + 1) / substeps, range(len(t)), t))
        x = diffrax.diffeqsolve(
            *(diffrax.ODETerm(slope), solver, 0, t[-1], None, jnp.zeros(2), p),
            saveat=diffrax.SaveAt(t0=True, steps=substeps),
            stepsize_controller=steps,
            adjoint=diffrax.ForwardMode(),
            max_steps=len(steps.ts) - 1,
            throw=False,
        ).ys
        return jnp.nansum((x[:, 0] + p["y0"] - y) ** 2)

    return lambda: float(loss(SILVERBOX.optimum))


def run() -> list[Row]:
    data = SILVERBOX.data()
    truth, peers = diffrax_loss(data, diffrax.Dopri8(), 12)(), []
    with empty_cache(), torch.no_grad():
        ours = sysid.Problem(SILVERBOX.solved(), data).loss
        first, loss = timed(ours)
        error = relative_error(loss, truth)
        for name in "Tsit5", "Dopri8":
            ladder = map(partial(diffrax_loss, data, getattr(diffrax, name)()), (1, 2, 3, 4, 6, 8, 12))
            if peer := next((peer for peer in ladder if relative_error(peer(), truth) <= 2 * error), None):
                peers.append((warm(peer), name, peer))
        _, name, peer = min(peers)
        seconds = side_by_side(ours, peer)
    note = accuracies(error, relative_error(peer(), truth), first)
    return [Row("one loss, 8,192 rows of cubic input", f"diffrax {name}, jit", *seconds, 2, note)]
