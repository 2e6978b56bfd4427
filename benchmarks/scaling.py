"""Growth of time and memory"""

from __future__ import annotations

from functools import partial

import numpy as np
import torch

import torchsysid as sysid
from benchmarks.harness import Row, duration, fresh_process, peak_megabytes, timed, warm
from tests.problems import SMALL, TCLab, Theophylline


def candidates(count):
    """``losses`` of lynx and hare, within 30% of the optimum."""
    reference = SMALL["lynx_hare"]
    problem = sysid.Problem(reference.model(), reference.data())
    theta = torch.empty(count, 6, dtype=torch.float64).uniform_(0.7, 1.3, generator=torch.Generator())
    theta *= torch.from_numpy(np.hstack(list(reference.optimum.values())))
    problem.losses(theta[:4096])
    return timed(partial(problem.losses, theta))[0], ""


def rows(count):
    """A loss and its gradient, on a record whose held input changes at every row."""
    rng = np.random.default_rng(0)
    table = {"t": np.arange(count), "Q1": rng.uniform(0, 100, count), "T1": rng.normal(50, 1, count)}
    setup, problem = timed(lambda: sysid.Problem(TCLab(22.0), sysid.Data(table)))
    return warm(lambda: problem.loss().backward()), f"; `Data` and `Problem` take {duration(setup)}"


def subjects(count):
    """A whole fit, with three parameters and eleven measurements for each subject."""
    rng, t = np.random.default_rng(0), np.array([0, 0.25, 0.5, 1, 2, 3.5, 5, 7, 9, 12, 24])
    ke, ka, clearance = np.array([0.08, 1.5, 0.04])[:, None, None] * rng.lognormal(0, 0.25, (3, count, 1))
    exact = 4 * ke * ka / clearance / (ka - ke) * (np.exp(-ke * t) - np.exp(-ka * t))
    noise = rng.normal(0, 0.3, exact.shape)
    table = {"experiment": np.arange(count).repeat(len(t)), "t": np.tile(t, count), "dose": 4}
    data = sysid.Data(table | {"conc": (exact + noise).ravel()})
    sysid.fit(Theophylline(data.experiments), data, seed=0)
    seconds, result = timed(partial(sysid.fit, Theophylline(data.experiments), data, seed=0))
    return seconds, f"; SSE {float(result.loss):.1f}, and {(noise**2).sum():.1f} at the truth"


def report(work, count):
    """Runs in a process of its own, so that the peak is this work's."""
    seconds, note = work(count)
    peak = peak_megabytes()
    print(seconds, f"{duration(seconds / count)} each; the whole process peaks at {peak:.0f} MB{note}")


def measured(work, count, title):
    _, printed = fresh_process(f"from benchmarks.scaling import *; report({work.__name__}, {count})")
    seconds, note = printed.splitlines()[-1].split(maxsplit=1)
    return Row(title.format(f"{count:,}"), "", float(seconds), note=note)


def run() -> list[Row]:
    return [
        *(measured(candidates, count, "`losses`, {} candidates") for count in (10**4, 10**5, 10**6)),
        *(measured(rows, count, "a loss and `backward()`, {} rows") for count in (10**4, 10**5, 10**6)),
        *(measured(subjects, count, "`fit`, {} subjects with their own parameters") for count in (50, 500)),
    ]
