"""A model as it was fitted, kept apart from whatever the user does to it afterwards."""

from __future__ import annotations

import copy
import inspect
import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from torchsysid.core.box import Box
from torchsysid.core.free import FreeParameters
from torchsysid.data.table import Data
from torchsysid.estimation.monitor import Monitor
from torchsysid.estimation.objective import Objective
from torchsysid.estimation.problem import Problem
from torchsysid.estimation.surface import Surface
from torchsysid.models.base import names_of
from torchsysid.models.ode import ODE
from torchsysid.ode.engine import Work


class ModelChanged(RuntimeError):
    """The model that was fitted can no longer be run."""


@dataclass(eq=False)
class Fitted:
    """The model, its data and its estimate ``theta``.

    A copy of the model is kept. No copy holds the globals that a model reads, so before each use it must
    give again the losses, ``signature``, that it gave at the fit.

    Attributes:
        models: the copy, where one can be made, and then the user's own model.
        options: those of ``Problem``.
        noise: the standard deviation of a particle filter's loss.
    """

    models: list[Any]
    data: Data
    options: dict[str, Any]
    theta: Tensor
    box: Box
    signature: Tensor | None = None
    noise: float = 0.0
    _problem: Problem | None = field(default=None, repr=False)
    _frozen: tuple[Objective, np.ndarray] | None = field(default=None, repr=False)

    @classmethod
    def of(cls, problem: Problem, theta: Tensor, options: dict[str, Any], *, sign: bool) -> Fitted:
        """For a problem whose model holds ``theta``. Without ``sign``, the model is not solved."""
        model, box = problem.model, problem.free.box()
        fitted = cls([*private_copy(model), model], problem.data, dict(options), theta, box)
        if not isinstance(model, ODE):
            fitted.options.update(engine=problem.engine, particles=problem.filter.particles)
            fitted.signature = fitted._sign(problem) if sign else None
            return fitted
        objective = problem.objective()
        fitted.options["engine"] = objective.engine.name
        fitted.signature = objective.losses(probes(theta, box)) if sign else None
        if objective.engine.name == "compiled":  # its code no longer looks at the model
            _ = objective.local_box
            fitted._frozen = objective, Surface(objective, Monitor()).point_of(theta[None])[0]
        return fitted

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"models": self.models[:1], "_problem": None, "_frozen": None}

    @property
    def is_ode(self) -> bool:
        return isinstance(self.models[0], ODE)

    @property
    def outputs(self) -> tuple[str, ...]:
        return names_of(self.models[0], "outputs") or names_of(self.models[0], "states")

    @property
    def engine_for_variants(self) -> str:
        """For work that also draws or predicts measurements, which may not compile although the fit did."""
        return "auto" if self.options["engine"] == "compiled" else "torch"

    def measurements(self, data: Data) -> np.ndarray:
        """``[rows, outputs]`` in the table's order, NaN where the data lack a cell or a whole column."""
        blank = np.full(len(data), np.nan)
        return np.column_stack([data.column(name) if data.has(name) else blank for name in self.outputs])

    def problem(self) -> Problem:
        """The problem that was fitted. Its model may hold other values than ``theta``."""
        if self._problem is not None and self._reproduces(self._problem):
            return self._problem
        for model in self.models:
            if FreeParameters(model, self.data.experiments).size == len(self.theta):
                self._problem = Problem(model, self.data, **self.options)
                if self._reproduces(self._problem):
                    return self._problem
        raise ModelChanged(
            f"{type(self.models[0]).__name__} no longer gives the loss that it gave when it was fitted: its "
            "equations, or a global variable or an attribute that they read, have changed or differ on a "
            "worker. Restore that or fit again. To run the changed model, use sysid.simulate"
        )

    def surface(self) -> tuple[Surface, np.ndarray]:
        """The loss of an ODE fit, and the estimate as a point on it."""
        if self._frozen is not None:
            return Surface(self._frozen[0], Monitor()), self._frozen[1]
        surface = Surface(self.problem().objective(), Monitor())
        return surface, surface.point_of(self.theta[None])[0]

    def frozen_rmse(self) -> dict[str, float]:
        """The fit's own RMSE without a look at the model, or nothing where that cannot be had."""
        if self._frozen is None or self._frozen[0].engine.system.likelihood:
            return {}
        errors = pd.DataFrame(errors_at(*self.surface()), columns=self.outputs)
        return ((errors**2).mean() ** 0.5).to_dict()

    def _sign(self, problem: Problem) -> Tensor:
        return problem.losses(probes(self.theta, self.box), seeds=torch.zeros(2, dtype=torch.int64))

    def _reproduces(self, problem: Problem) -> bool:
        return self.signature is None or same_losses(self._sign(problem), self.signature, self.noise)


def errors_at(surface: Surface, point: np.ndarray) -> np.ndarray:
    """``[rows of the schedule, outputs]``: a least-squares fit's residuals, NaN where nothing is measured."""
    objective, schedule = surface.objective, surface.objective.schedule
    y, weights = (part.cpu().numpy() for part in schedule.measurements())
    work = Work(
        torch.from_numpy(point).to(objective.free.device), objective.jobs, schedule, objective.settings
    )
    errors = np.empty_like(y)
    for part in work.parts(1 + 2 * y.shape[1]):
        seen = objective.engine.rows(part)[0][..., 1 : 1 + y.shape[1]].numpy(force=True)
        positions, real = schedule.row_grid(part.job.cpu().numpy(), seen.shape[1])
        errors[positions[real]] = y[positions[real]] - seen[real]
    return np.where(weights > 0, errors, np.nan)


def probes(theta: Tensor, box: Box) -> Tensor:
    """``[2, n]``: ``theta``, and a point near it in which every entry differs."""
    share = torch.linspace(0.31, 0.43, len(theta), dtype=torch.float64, device=theta.device)
    return torch.stack([theta, box.from_unit(torch.lerp(box.to_unit(theta), share, 0.01))])


def same_losses(now: Tensor, before: Tensor, noise: float = 0.0) -> bool:
    """Whether they differ by no more than another machine's rounding, or a filter's ``noise``, explains."""
    size = before.nan_to_num(0.0, 0.0, 0.0).abs().max().item()
    slack = 1e-6 * size + 10 * noise
    return math.isinf(slack) or torch.allclose(now.cpu(), before.cpu(), rtol=0, atol=slack)


def tensors_of(model: nn.Module) -> dict[str, Tensor]:
    """The parameters and buffers, by name."""
    return {**dict(model.named_parameters()), **dict(model.named_buffers())}


def private_copy(model: nn.Module) -> list[Any]:
    """A deep copy in a list, which is empty if the model cannot be copied whole."""
    for module in model.modules():
        for function in filter(inspect.isfunction, vars(module).values()):
            # A copy would share this function, and so go on reading the original's parameters.
            if any(isinstance(cell.cell_contents, nn.Module | Tensor) for cell in function.__closure__ or ()):
                return []
    try:
        return [copy.deepcopy(model)]
    except (TypeError, RuntimeError, copy.Error):  # it holds a lock, a file or a tensor with a graph
        return []
