"""Run a model forward."""

from __future__ import annotations

import weakref
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from torchsysid.core.free import FreeParameters
from torchsysid.data.table import Data
from torchsysid.estimation.objective import Objective
from torchsysid.estimation.problem import check_arguments
from torchsysid.models.base import names_of
from torchsysid.models.ode import ODE
from torchsysid.ode.kernel.layout import FAILURES, Settings
from torchsysid.ode.solver import MAX_STEPS, RTOL, Solver, settings_for, signature
from torchsysid.ode.system import System
from torchsysid.ode.tracers import Tracers

_kept = WeakIdKeyDictionary()


def simulate(
    model: Any,
    times_or_data: Any,
    *,
    engine: str = "auto",
    rtol: float = RTOL,
    atol: float | None = None,
    max_steps: int = MAX_STEPS,
    seed: int | None = None,
) -> pd.DataFrame:
    """The states and outputs of a model at its present parameters, with a row for each row asked for.

    Args:
        times_or_data: times in any order, or a ``Data``, which also brings inputs, doses and experiments.
        seed: for a ``StateSpace``, whose states and outputs are random. An ``ODE`` that observes a
            distribution gives its mean.

    The other options are those of ``Problem``. An output takes the column of a state of the same name.
    """
    given, data = isinstance(times_or_data, Data), rows_asked_for(model, times_or_data)
    check_arguments(model, data, engine)
    if isinstance(model, ODE):
        simulator = Simulator(model, data, engine, settings_for(rtol, atol, max_steps), from_zero=not given)
        values, status = simulator(simulator.objective.free.values()[None])
        if status[0]:
            raise RuntimeError(
                f"the model cannot be simulated at its present parameters: {FAILURES[int(status[0])]}"
            )
        columns = dict(zip(simulator.columns, values.cpu().numpy()[0].T, strict=True))
    else:
        from torchsysid.filtering.simulation import simulate_states

        columns = simulate_states(model, data, seed, engine)
    return data.index_frame(columns)


class Simulator:
    """The states and then the outputs of an ODE model at every row, for many parameter vectors."""

    def __init__(
        self, model: ODE, data: Data, engine: str, settings: Settings, from_zero: bool = False
    ) -> None:
        self.model = model  # the tracers do not keep it alive
        solver = Solver(_tracers_of(model, data), data, engine, settings, from_zero)
        self.objective = Objective(solver.engine(), solver.schedule, settings, solver.schedule.numbers)
        self.columns = [*solver.system.declared.states, *solver.system.declared.outputs]

    def __call__(self, theta: Tensor) -> tuple[Tensor, Tensor]:
        """``[P, n]`` -> ``[P, rows, columns]`` in the data's order, and a status ``[P]``, 0 if solved."""
        schedule, engine = self.objective.schedule, self.objective.engine
        with torch.no_grad():
            if len(schedule.counts) == 1 and schedule.in_order:
                return engine.rows(self.objective.work(theta))
            values = theta.new_empty(len(theta), len(schedule.source), len(self.columns))
            status = theta.new_zeros(len(theta))
            # Jobs are padded to the longest that is solved with them.
            lengths = np.ceil(np.log2(schedule.counts))
            for length in np.unique(lengths):
                jobs = np.flatnonzero(lengths == length)
                rows, statuses = engine.rows(self.objective.work(theta, schedule.numbers[jobs]))
                positions, real = schedule.row_grid(jobs, rows.shape[1])
                rows = rows.unflatten(0, (len(theta), -1))
                values[:, schedule.source[positions[real]]] = rows[:, torch.from_numpy(real)]
                status = torch.maximum(status, statuses.view(len(theta), -1).amax(dim=1))
        return values, status


def _tracers_of(model: ODE, data: Data) -> Tracers:
    """Those of the model's last simulation if they still fit, since checking a trace is quicker than making one."""
    now, kept = (signature(model), data.experiments), _kept.get(model)
    if kept is None or kept[0] != now:
        proxy: Any = weakref.proxy(model)
        system = System(proxy, FreeParameters(model, data.experiments), has_sd=False)
        kept = _kept[model] = now, Tracers(system, measured=False)
    return kept[1]


def rows_asked_for(model: Any, times: Any) -> Data:
    """A ``Data`` as it is, or one made of times."""
    if isinstance(times, Data):
        return times
    if isinstance(times, pd.DataFrame | dict):
        raise TypeError("expected times or a sysid.Data. Wrap the table: sysid.Data(table, time=...)")
    if needed := [*names_of(model, "inputs"), *getattr(model, "impulses", ())]:
        raise ValueError(
            f"the model reads the columns {needed}, so give it a sysid.Data that holds them, not times alone"
        )
    times = times.detach().cpu() if isinstance(times, Tensor) else times
    return Data({"t": np.atleast_1d(np.asarray(times))})
