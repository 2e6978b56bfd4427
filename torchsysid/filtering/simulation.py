"""Draw states and measurements from a state-space model."""

from __future__ import annotations

import numpy as np

from torchsysid.core.free import FreeParameters
from torchsysid.data import Data
from torchsysid.filtering.likelihood import FilterLikelihood
from torchsysid.filtering.runs import ROWS
from torchsysid.filtering.variants import Simulating
from torchsysid.models.state_space import StateSpace


class _Simulator(FilterLikelihood):
    """A filter of one particle and no measurements, whose mean is therefore a random path."""

    kind, measured = Simulating, False


def simulate_states(model: StateSpace, data: Data, seed: int | None, engine: str) -> dict[str, np.ndarray]:
    """One random path: a column for each entry of the state and each output, in the order of the data's rows.

    Only the data's inputs are read. A state with an output's name gets the suffix ``_state``.
    """
    free = FreeParameters(model, data.experiments)
    simulator = _Simulator(model, data, free, engine=engine, particles=1, seed=seed, resample_below=0)
    step, runs = simulator.run(simulator.request(free.values()[None], keep=ROWS))
    if (runs.failed_at >= 0).any():
        t = int(runs.failed_at[runs.failed_at >= 0][0])
        raise ValueError(
            f"{'transition' if t else 'initial'} or observe failed at t = {t}: a distribution has an argument "
            "out of its range, or a value is not finite. Check the model's parameters"
        )
    columns = simulator.series.unsorted(runs.summary[0, :, 2:]).T.numpy(force=True)
    return dict(zip(step.columns, columns, strict=True))
