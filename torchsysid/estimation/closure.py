"""A problem as a closure for torch's optimizers and ours."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from torchsysid.core.box import flatten
from torchsysid.estimation.objective import Batch, Objective
from torchsysid.models.ode import ODE

if TYPE_CHECKING:
    from torchsysid.estimation.problem import Problem


@dataclass(frozen=True)
class Closure:
    """Called, it returns the loss and leaves its gradient. ``score`` takes a population, without gradients."""

    problem: Problem
    batch: Batch | None
    objective: Objective | None = None

    def for_one_step(self) -> Closure:
        """A closure whose ``score`` does not look at an ODE model again, for calls between which it cannot change."""
        return (
            self if self.filtered else Closure(self.problem, self.batch, self.problem.objective(self.batch))
        )

    @property
    def filtered(self) -> bool:
        """Whether the losses are a particle filter's, whose bias an optimizer can then allow for."""
        return not isinstance(self.problem.model, ODE)

    def __call__(self) -> Tensor:
        for parameter in self.problem.free.tensors:
            parameter.grad = None
        with torch.enable_grad():
            loss = self.problem.loss(self.batch)
            if loss.requires_grad:
                loss.backward()
        return loss.detach()

    def score(self, parameters: Sequence[Tensor], values: Tensor) -> Tensor:
        """The losses with ``[P, n]`` flat ``values`` in the place of these ``parameters``."""
        tensors = (self.objective or self.problem).free.tensors
        if list(map(id, parameters)) != list(map(id, tensors)):
            given = dict(
                zip(map(id, parameters), values.split([p.numel() for p in parameters], dim=1), strict=True)
            )
            columns = [
                given[id(p)] if id(p) in given else flatten([p]).expand(len(values), -1) for p in tensors
            ]
            values = torch.cat(columns, dim=1)
        if self.objective is None:
            return self.problem.losses(values, self.batch)
        return self.objective.losses(values.double())
