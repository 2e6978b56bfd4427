"""How often 95% intervals hold the truth: simulated lynx and hare records"""

from __future__ import annotations

import math
from collections import defaultdict
from functools import partial

import numpy as np

import torchsysid as sysid
from benchmarks.harness import Row, timed
from tests.problems import SMALL

RECORDS, RESAMPLES, NOISE = 1000, 256, 4.0
OUTPUTS = ["hare", "lynx"]


class Tally:
    """For each kind of interval, the share of the truths that it held in each record, and its seconds."""

    def __init__(self):
        self.shares, self.seconds = defaultdict(list), defaultdict(list)

    def add(self, kind, truth, seconds, lower, upper):
        self.shares[kind].append(np.mean((np.asarray(lower) <= truth) & (truth <= np.asarray(upper))))
        self.seconds[kind].append(seconds)

    def add_table(self, kind, truth, make):
        seconds, table = timed(lambda: make().to_frame())
        self.add(kind, truth, seconds, table["lower"], table["upper"])

    def rows(self, goal=None):
        rows = []
        for kind, shares in self.shares.items():
            share, error = np.mean(shares), np.std(shares, ddof=1) / math.sqrt(len(shares))
            note = f"covers {share:.1%} ± {error:.1%} over {len(shares):,} records; the time is for one"
            if goal:
                note += f"; the goal is {goal[0]:.0%} to {goal[1]:.0%}"
                note += " **missed**" * (not goal[0] <= share <= goal[1])
            rows.append(Row(kind, "", float(np.median(self.seconds[kind])), note=note))
        return rows


def run() -> list[Row]:
    reference, rng, tally = SMALL["lynx_hare"], np.random.default_rng(0), Tally()
    truth, times = np.hstack(list(reference.optimum.values())), reference.data().times
    exact = sysid.simulate(reference.solved(), times)[OUTPUTS].to_numpy()
    for seed in range(RECORDS):
        record, another = exact + rng.normal(0, NOISE, (2, *exact.shape))
        data = sysid.Data(dict(zip(OUTPUTS, record.T, strict=True), t=times))
        result = sysid.fit(reference.model(), data, seed=seed)
        tally.add_table("standard errors", truth, lambda result=result: result)
        tally.add_table("profiles", truth, result.profiles)
        tally.add_table(f"a bootstrap of {RESAMPLES}", truth, partial(result.bootstrap, RESAMPLES, seed=seed))
        seconds, bands = timed(result.predict)
        for kind, band, target in (("confidence", "", exact), ("prediction", "_prediction", another)):
            ends = (bands[[f"{name}{band}_{end}" for name in OUTPUTS]] for end in ("lower", "upper"))
            tally.add(f"{kind} bands", target, seconds, *ends)
    return tally.rows((0.93, 0.97))
