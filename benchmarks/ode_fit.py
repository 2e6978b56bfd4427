"""Whole fits of ODE models, from bounds alone"""

from __future__ import annotations

import pickle
import statistics
from functools import partial
from pathlib import Path

import numpy as np

import torchsysid as sysid
from benchmarks import plain_models, with_jax, with_scipy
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
    slope, start = getattr(plain_models, name), getattr(model, "start", (None,) * len(model.states))
    starts = np.random.default_rng(0).random((STARTS, bounds.shape[1]))
    return plain_models.Task(slope, start, float(model.t0), data.times.copy(), y, bounds, starts)


def whole_fit(name):
    reference, task = SMALL[name], task_of(name)
    data = reference.data()

    def reached(losses):
        return int((np.asarray(losses) <= 1.001 * reference.loss).sum())

    first, _ = timed(partial(sysid.fit, reference.model(), data, seed=0))
    fits = [timed(partial(sysid.fit, reference.model(), data, seed=seed)) for seed in range(SEEDS)]
    tools = {"SciPy with Numba": with_scipy, "diffrax with optimistix": with_jax}
    peers = {peer: timed(tool.multistart(task)) for peer, tool in tools.items()}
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
