"""A problem's posterior density, in coordinates that have no bounds."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution, constraints
from torch.nn.functional import logsigmoid

from torchsysid.core.box import Box
from torchsysid.core.calling import CPU, Calling
from torchsysid.core.free import FreeParameters
from torchsysid.estimation.problem import Problem
from torchsysid.models.ode import ODE


class Density:
    """The log posterior up to a constant. All its tensors are on the CPU.

    An entry with two bounds is sampled as the logit of its unit coordinate, so that a posterior piled up
    against a bound looks like a bell. Any other is sampled as its unit coordinate.
    """

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        box = problem.free.box()
        self.box = Box.around(problem.free.values().cpu(), box.lower, box.upper, box.log)
        self.closed = self.box.lower.isfinite() & self.box.upper.isfinite()
        self.limits = self.box.to_unit(self.box.lower), self.box.to_unit(self.box.upper)
        self.power, self.factor = 0.0, 1.0
        if isinstance(problem.model, ODE):
            objective = problem.objective()
            if problem.data.sd:
                self.factor = 0.5
            elif not objective.engine.system.likelihood:
                # Under the prior 1 / variance, the shared variance integrates out to SSE ** (-count / 2).
                _, weights = objective.schedule.measurements()
                self.power = int((weights > 0).sum()) / 2

    def __call__(self, points: Tensor, seeds: Tensor) -> Tensor:
        """``[P, n]`` -> ``[P]``. The model is not run where the prior is zero."""
        unit = self._unit(points)
        values = self.box.from_unit(unit)
        logit_slope = torch.where(self.closed, logsigmoid(points) + logsigmoid(-points), 0.0)
        heights = self.log_prior(values) + (logit_slope + self.box.slope(values).log()).sum(1)
        inside = self.closed | (unit >= self.limits[0]) & (unit <= self.limits[1])
        alive = heights.isfinite() & inside.all(1)
        if alive.any():
            losses = self._losses(values[alive].to(self.free.device), seeds[alive]).cpu()
            heights[alive] -= (
                self.power * losses.clamp(min=1e-300).log() if self.power else self.factor * losses
            )
        return torch.where(alive & heights.isfinite(), heights, -math.inf)

    def values(self, points: Tensor) -> Tensor:
        """Physical values."""
        return self.box.from_unit(self._unit(points))

    def points(self, values: Tensor, inset: float = 1e-12) -> Tensor:
        """The inverse of ``values``, after moving at least ``inset`` of the box inside the bounds."""
        unit = self.box.to_unit(values.cpu()).clamp(self.limits[0] + inset, self.limits[1] - inset)
        return torch.where(self.closed, unit.logit(), unit)

    def log_prior(self, values: Tensor) -> Tensor:
        """``[P, n]`` -> ``[P]``. A parameter without a prior is uniform in its physical units."""
        total = values.new_zeros(len(values))
        free = self.free
        for name, value in free.split(values).items():
            prior = getattr(free.named[name], "prior", None)
            if prior is not None:
                total += _log_prior(name, prior, value)
        return total

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("free", "_losses")}

    @cached_property
    def free(self) -> FreeParameters:
        return self.problem.free

    @cached_property
    def _losses(self) -> Callable[[Tensor, Tensor], Tensor]:
        """Of the model as it is at the first call. Looking at it again would cost more than many a loss."""
        if isinstance(self.problem.model, ODE):
            objective = self.problem.objective()
            return lambda values, seeds: objective.losses(values)
        likelihood = self.problem.filter.pinned()
        return lambda values, seeds: likelihood.losses(values, seeds=seeds)

    def _unit(self, points: Tensor) -> Tensor:
        return torch.where(self.closed, points.sigmoid(), points)


def _log_prior(name: str, prior: Distribution, value: Tensor) -> Tensor:
    shape, wanted = prior.batch_shape + prior.event_shape, value.shape[1:]
    sizes = zip(shape[::-1], wanted[::-1], strict=False)
    if shape.numel() == 1 and not wanted:
        value = value.reshape(len(value), *shape)
    elif len(shape) > len(wanted) or any(given not in (1, needed) for given, needed in sizes):
        raise ValueError(
            f"the prior of {name!r} has shape {list(shape)}, which does not broadcast over the parameter's "
            f"shape {list(wanted)}. Give one distribution for all entries, or one for each"
        )
    with Calling({}, CPU):  # in float64, and a value outside the support does not raise
        inside = (prior.support or constraints.real).check(value).reshape(len(value), -1).all(1)
        return torch.where(inside, prior.log_prob(value).reshape(len(value), -1).sum(1), -math.inf)
