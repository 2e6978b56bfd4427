"""Draw states and measurements from a state-space model."""

from __future__ import annotations

import numpy as np
import torch

from torchsysid.core.free import FreeParameters
from torchsysid.data import Data
from torchsysid.filtering.population import Population
from torchsysid.filtering.series import Series
from torchsysid.filtering.step import Step
from torchsysid.models.state_space import Declaration, StateSpace


def simulate_states(model: StateSpace, data: Data, seed: int | None = None) -> dict[str, np.ndarray]:
    """One random path: a column for each entry of the state and each output, in the order of the data's rows.

    Only the data's inputs are read. A state with an output's name gets the suffix ``_state``.
    """
    declared, free = Declaration.of(model), FreeParameters(model, data.experiments)
    series = Series(declared, data, free.device, measured=False)
    step = Step(model, free, series)
    stream = np.random.default_rng(None if seed is None else seed % 2**64)
    rows = []
    for experiment, local in enumerate(free.local(free.values()[None], torch.arange(len(free.index)))):
        population = Population(step, local[None], int(stream.integers(2**63)))
        x = local.new_zeros((1, 1, *step.shape), dtype=step.dtype)
        for t in range(len(series.rows(experiment))):
            row = series.row(experiment, t)
            x, moved = population(step.move if t else step.start, row, x)
            *y, measured = population(step.measure, row, x)
            if not (moved + measured).isfinite():
                method = "observe" if moved.isfinite() else "transition" if t else "initial"
                raise ValueError(
                    f"{method} failed at t = {t}: a distribution has an argument out of its range, or a "
                    "value is not finite. Check the model's parameters"
                )
            rows.append(torch.cat([x.reshape(-1), y[0].reshape(-1)]))
    names = [f"{name}_state" if name in declared.outputs else name for name in step.names]
    columns = series.unsorted(torch.stack(rows)).T.numpy(force=True)
    return dict(zip([*names, *declared.outputs], columns, strict=True))
