"""How often 95% intervals hold the truth: simulated counts from a state-space model"""

from __future__ import annotations

from functools import partial

import numpy as np
import torch

import torchsysid as sysid
from benchmarks.coverage import Tally
from benchmarks.harness import Row, timed
from tests.state_space_problems import Counts, series

RECORDS, PROFILED, ROWS = 54, 12, 200
#: Poisson counts whose log rate is an autoregression: phi, sigma and beta.
TRUTH = np.array([0.8, 0.25, 18.0])


def run() -> list[Row]:
    model, tally = Counts(), Tally()
    model.load_state_dict(dict(zip(("phi", "sigma", "beta"), torch.tensor(TRUTH), strict=True)))
    for seed in range(RECORDS):
        y, another = (
            sysid.simulate(model, np.arange(ROWS), seed=2 * seed + k)["y"].to_numpy() for k in (0, 1)
        )
        result = sysid.fit(Counts(), series(y), seed=seed)
        tally.add_table("standard errors", TRUTH, lambda result=result: result)
        if seed < PROFILED:
            name = result.names[seed % 3]
            tally.add_table("one profile", TRUTH[seed % 3], partial(result.profiles, [name]))
            seconds, bands = timed(partial(result.predict, series(another)))
            ends = bands["y_prediction_lower"], bands["y_prediction_upper"]
            tally.add("prediction bands, one step ahead", another, seconds, *ends)
    return tally.rows()
