"""Whole fits of ODE models, from bounds alone"""

from __future__ import annotations

import pickle
import statistics
import warnings
from functools import partial
from pathlib import Path

import numba
import numpy as np
from scipy.integrate import ODEintWarning, odeint
from scipy.optimize import least_squares

import torchsysid as sysid
from benchmarks import plain_models, with_jax
from benchmarks.harness import Row, duration, empty_cache, fresh_process, timed
from tests.problems import SMALL

STARTS, SEEDS = 64, 5

OUR_PROCESS = """
import torchsysid as sysid
from tests.problems import LynxHare
print(float(sysid.fit(LynxHare(), sysid.datasets.lynx_hare(), seed=0).loss))
"""
THEIR_PROCESS = """
import os, pickle
from benchmarks.with_jax import multistart
with open(os.environ["TASK"], "rb") as file:
    print(multistart(pickle.load(file))().min())
"""


def task_of(name):
    """The same problem for the peers, who search the same box on the same scales."""
    model, data = SMALL[name].model(), SMALL[name].data()
    bounds = sysid.Problem(model, data).bounds.numpy()
    y = np.column_stack([data.column(state) for state in model.states])
    log = (bounds[0] > 0) & (bounds[1] >= 100 * bounds[0])
    starts = np.random.default_rng(0).random((STARTS, len(log)))
    slope, start = getattr(plain_models, name), getattr(model, "start", None)
    return plain_models.Task(slope, start, float(model.t0), data.times.copy(), y, bounds, log, starts)


def scipy_multistart(task):
    """A call that runs ``least_squares`` on LSODA from each start, for their losses."""
    slope, times = numba.njit(task.slope, error_model="numpy"), np.append(task.t0, task.t)

    def residuals(unit):
        p = task.physical(np, unit)
        x = odeint(slope, task.initial(np, p), times, (p,), rtol=task.rtol, atol=task.atol, tfirst=True)
        return np.nan_to_num((x[1:] - task.y).clip(-1e6, 1e6), nan=1e6).ravel()

    def fits():
        local = partial(least_squares, residuals, bounds=(0, 1), diff_step=1e-4, ftol=1e-5, max_nfev=100)
        with warnings.catch_warnings(action="ignore", category=ODEintWarning):
            return np.array([2 * local(start).cost for start in task.starts])

    residuals(task.starts[0])
    return fits


def whole_fit(name):
    reference, task = SMALL[name], task_of(name)
    data = reference.data()

    def reached(losses):
        return int((np.asarray(losses) <= 1.001 * reference.loss).sum())

    first, _ = timed(partial(sysid.fit, reference.model(), data, seed=0))
    fits = [timed(partial(sysid.fit, reference.model(), data, seed=seed)) for seed in range(SEEDS)]
    compiled = with_jax.multistart(task)
    peers = {"SciPy with Numba": timed(scipy_multistart(task)), "diffrax with optimistix": timed(compiled)}
    peer = min(peers, key=lambda peer: peers[peer][0])
    note = (
        f"within 0.1%: {reached([float(result.loss) for _, result in fits])} of {SEEDS} seeds against "
        f"{reached(peers[peer][1])} of {STARTS} starts; our first call {duration(first)}"
    )
    ours = statistics.median(seconds for seconds, _ in fits)
    return Row(f"`fit`: {name}", f"{STARTS} starts of {peer}", ours, peers[peer][0], None, note)


def fresh_processes():
    with empty_cache() as folder:
        Path(folder, "task").write_bytes(pickle.dumps(task_of("lynx_hare")))
        jax_cache = {"JAX_COMPILATION_CACHE_DIR": folder, "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
        ours = partial(fresh_process, OUR_PROCESS)
        theirs = partial(fresh_process, THEIR_PROCESS, TASK=str(Path(folder, "task")), **jax_cache)
        cold, *warm = [(ours(), theirs()) for _ in range(3)]
    (seconds, loss), (their_seconds, their_loss) = map(min, zip(*warm, strict=True))
    note = (
        f"SSE {float(loss):.3f} against {float(their_loss):.3f}; with empty caches {duration(cold[0][0])} "
        f"against {duration(cold[1][0])}"
    )
    work = "a fresh process to the fit of lynx and hare, disk caches warm"
    return Row(work, f"{STARTS} starts of diffrax with optimistix", seconds, their_seconds, 2, note)


def run() -> list[Row]:
    with empty_cache():
        rows = [whole_fit(name) for name in SMALL]
    ours = statistics.geometric_mean(row.ours for row in rows)
    theirs = statistics.geometric_mean(row.theirs for row in rows)
    return [*rows, Row("`fit`: geometric mean", "the faster peer", ours, theirs, 10), fresh_processes()]
