"""Textbook models on simulated data, from wide bounds"""

from __future__ import annotations

import statistics
from dataclasses import replace
from functools import partial

import numba
import numpy as np
import torch
from scipy.integrate import odeint

import torchsysid as sysid
from benchmarks import with_scipy
from benchmarks.harness import Row, timed
from benchmarks.plain_models import Task, initial_state
from benchmarks.textbook_models import MODELS

STARTS, SEEDS, NOISE = 32, 5, 0.03


class Model(sysid.ODE):
    t0 = 0

    def __init__(self, textbook):
        super().__init__()
        self.textbook = textbook
        self.states = tuple(f"x{i}" for i in range(len(textbook.start)))
        self.outputs = self.states[: textbook.measured]
        self.p = sysid.Parameter(bounds=tuple(np.array(textbook.parameters).T[1:]))

    def initial(self):
        return torch.tensor(initial_state(self.textbook.start, self.p))

    def forward(self, t, x):
        return torch.stack(self.textbook.slope(torch, t, x, self.p))


def simulated(textbook):
    """The peer's task, our data (SciPy's solution with noise), and the loss of a fit from the truth."""
    truth, *bounds = np.array(textbook.parameters, dtype=float).T.copy()
    compiled, t = numba.njit(textbook.slope, error_model="numpy"), textbook.times
    options = {"rtol": 1e-11, "atol": 1e-12, "hmax": t[-1] / 100, "mxstep": 10**6, "tfirst": True}
    x = odeint(
        partial(textbook.slope, np), initial_state(textbook.start, truth), [0, *t], (truth,), **options
    )
    exact, rng = x[1:, : textbook.measured], np.random.default_rng(0)
    sd = NOISE * exact.std(axis=0)
    y, starts = rng.normal(exact, sd), rng.random((STARTS, len(truth)))
    task = Task(
        lambda t, x, p: compiled(np, t, x, p), textbook.start, 0.0, t, y, np.array(bounds), starts, sd
    )
    from_truth = with_scipy.multistart(replace(task, starts=[task.unit(truth)], rtol=1e-10))()[0]
    outputs = Model(textbook).outputs
    data = sysid.Data(dict(zip(outputs, y.T, strict=True), t=t), sd=dict(zip(outputs, sd, strict=True)))
    return task, data, min(from_truth, (task.errors(exact) ** 2).sum())


def compare(name):
    """The best loss is the least that either side finds, or a local fit that starts at the truth."""
    task, data, from_truth = simulated(MODELS[name])
    fits = [timed(partial(sysid.fit, Model(MODELS[name]), data, seed=seed)) for seed in range(SEEDS)]
    theirs, losses = timed(with_scipy.multistart(task))
    optimum = min(from_truth, *losses, *(float(result.loss) for _, result in fits))
    ours = sum(float(result.loss) <= 1.001 * optimum for _, result in fits)
    note = (
        f"within 0.1% of the best loss: {ours} of {SEEDS} seeds against "
        f"{(losses <= 1.001 * optimum).sum()} of {STARTS} starts"
    )
    seconds = statistics.median(seconds for seconds, _ in fits)
    return Row(f"`fit`: {name}", f"{STARTS} starts of SciPy with Numba", seconds, theirs, None, note)


def run() -> list[Row]:
    return [compare(name) for name in MODELS]
