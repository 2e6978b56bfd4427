"""Measurements that have no density whatever the parameters are, found before any search."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch import distributions as dist
from torch.distributions import Distribution, constraints

from torchsysid.core.calling import REJECTIONS, Calling
from torchsysid.core.free import FreeParameters
from torchsysid.data.table import Data
from torchsysid.estimation.objective import Objective
from torchsysid.filtering.drawing import Drawing
from torchsysid.filtering.series import Series
from torchsysid.filtering.step import Step
from torchsysid.models.laws import SideBySide, as_law, parts_of
from torchsysid.models.measurement import has_marginals
from torchsysid.models.state_space import StateSpace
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
    _check(law_at, torch.where(weights > 0, y, torch.nan), data, schedule.source, system.declared.outputs)


def check_state_space(model: StateSpace, free: FreeParameters, series: Series) -> None:
    """Raise for the first impossible measurement of a state-space model."""
    step, outputs = Step(model, free, series), series.declared.outputs

    def law_at(row: int) -> Any:
        experiment = int(np.searchsorted(series.offsets, row, side="right")) - 1
        t, y, u = series.row(experiment, row - int(series.offsets[experiment]))
        local = free.local(free.values()[None], torch.tensor([experiment]))[0]
        with Calling(free.stand_ins(local), free.device), Drawing(torch.Generator(free.device)):
            return step.observed(t, u, step.start(t, y, u, y)[0])

    _check(law_at, series.table[:, : len(outputs)], series.data, series.data.order, outputs)


def _check(law_at: Callable[[int], Any], y: Tensor, data: Data, source: Any, outputs: Sequence[str]) -> None:
    """The law may differ between rows, so a suspect is judged by the law of its own row."""
    suspects, row = torch.ones_like(y, dtype=torch.bool), 0
    while suspects.any():
        law = None
        with torch.no_grad(), contextlib.suppress(*REJECTIONS):
            law = law_at(row)
        if not isinstance(law, Distribution) or (law.batch_shape + law.event_shape).numel() != len(outputs):
            return
        whole = SideBySide(parts_of(law))
        suspects &= torch.cat([_impossible(*pair) for pair in whole.split(y)], dim=1)
        if suspects[row].any():
            k = int(suspects[row].int().argmax())
            part = whole.parts[np.searchsorted(np.cumsum(whole.sizes), k, side="right")]
            raise ValueError(f"{data.locate(outputs[k], source[row])}: {_complaint(part, y[row, k])}")
        row = int(suspects.any(dim=1).int().argmax())


def _complaint(law: Distribution, value: Tensor) -> str:
    name = type(law).__name__
    if value.isnan():
        return (
            f"the cell is empty, but the joint distribution {name} needs whole rows. Fill it in, empty the "
            "rest of the row, or return one distribution for each output"
        )
    return (
        f"{value:g} is impossible under {name}, whose support is {_support(law)}. Correct the cell, leave it "
        "empty, or let observe return a distribution that allows it"
    )


def _impossible(law: Distribution, y: Tensor) -> Tensor:
    """Which of the ``[rows, entries]`` cells rule out every distribution of this kind."""
    present = ~y.isnan()
    if law.event_shape:
        return ~present & present.any(dim=1, keepdim=True) & (not has_marginals(law))
    support = _support(law)
    return torch.zeros_like(present) if support is None else present & ~support.check(y)


def _support(law: Distribution) -> Any:
    """As much of the support as no parameter can move, or None."""
    owner = next(kind for kind in type(law).__mro__ if {"support", "log_prob"} & vars(kind).keys())
    if not law._validate_args or "support" not in vars(owner) or owner is Distribution:
        return None  # a log_prob of the user's may well take what its parent's refuses
    if isinstance(law, dist.MixtureSameFamily):
        return _support(law.component_distribution)
    support: Any = law.support
    if constraints.is_dependent(support) or hasattr(support, "base_constraint"):
        return None
    if any(isinstance(end, Tensor) for end in vars(support).values()):
        return constraints.nonnegative_integer if isinstance(law, dist.Binomial) else None
    return support
