"""Measurements that have no density whatever the parameters are, found before any search."""

from __future__ import annotations

from typing import Any

import torch

from torchsysid.core.calling import Calling
from torchsysid.data.table import Data
from torchsysid.estimation.objective import Objective
from torchsysid.models.laws import as_law
from torchsysid.models.support import first_impossible
from torchsysid.ode.eager import EagerSystem


def check_ode(objective: Objective, data: Data) -> None:
    """Raise for the first impossible measurement of an ODE model."""
    system, schedule = objective.engine.system, objective.schedule
    if not system.likelihood:
        return
    eager, local = EagerSystem(system), objective.work(system.free.values()[None]).theta

    def law_at(row: int) -> Any:
        job = int((schedule.spans[:, 1] <= row).sum())
        elapsed, t = schedule.rows[row : row + 1, :2].T
        segment = schedule.segments[schedule.segments_at(job, elapsed.cpu().numpy())]
        x, u = eager.initial(local[job : job + 1], segment)[0], eager.inputs(segment, elapsed)[0]
        with Calling(system.free.stand_ins(local[job]), x.device):
            return as_law(system.model.observe(t[0].clone(), x, *[u] * bool(len(u))))

    y, weights = schedule.measurements()
    if found := first_impossible(law_at, torch.where(weights > 0, y, torch.nan)):
        row, column, complaint = found
        raise ValueError(f"{data.locate(system.declared.outputs[column], schedule.source[row])}: {complaint}")
