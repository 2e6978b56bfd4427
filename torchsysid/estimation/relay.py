"""A problem whose evaluations pass through a fit's journal, and whose filters run on its workers."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchsysid.core.box import Box
from torchsysid.estimation.objective import Batch, Objective
from torchsysid.estimation.parallel import in_order
from torchsysid.estimation.problem import Problem
from torchsysid.estimation.storage.checkpoint import Journal, checksum
from torchsysid.estimation.supervisor import Supervisor
from torchsysid.estimation.uncertainty.fitted import Fitted
from torchsysid.filtering.runs import Request
from torchsysid.models.ode import ODE
from torchsysid.ode.engine import Engine, Expansion, Work

#: Into how many jobs the filters of one call are split, since each job ships the model.
MOST_JOBS = 64


class RelayedProblem(Problem):
    """An ordinary problem while ``supervisor`` is ``None``."""

    supervisor: Supervisor | None = None

    def objective(self, batch: Batch | None = None) -> Objective:
        objective = super().objective(batch)
        if self.supervisor is None or self.supervisor.journal is None:
            return objective
        return objective.changed(engine=_Recorded(objective.engine, self.supervisor.journal))

    def losses(self, theta: Any, batch: Batch | None = None, *, seeds: Tensor | None = None) -> Tensor:
        supervisor = self.supervisor
        if supervisor is None or isinstance(self.model, ODE):
            return super().losses(theta, batch, seeds=seeds)
        # The request draws its noise now, so the stream moves on alike whoever runs it, or if nobody does.
        request = self.filter.request(
            theta, None if batch is None else torch.from_numpy(batch.positions), seeds
        )
        compute = partial(self._filtered, request, supervisor)
        if supervisor.journal is None:
            return compute()
        return supervisor.journal.step(checksum(*request), compute).to(self.free.device, copy=True)

    def _filtered(self, request: Request, supervisor: Supervisor) -> Tensor:
        shipped = supervisor.shipped
        # In torch, a filter's noise depends on its neighbours.
        if shipped is None or self.engine != "compiled":
            return _losses(self, request)
        size = math.ceil(len(request.local) / MOST_JOBS)
        shares = (slice(first, first + size) for first in range(0, len(request.local), size))
        jobs = [request._replace(local=request.local[s].clone(), keys=request.keys[s]) for s in shares]
        parts = list(
            in_order(supervisor.executor, partial(_on_worker, shipped), jobs, lambda: supervisor.spend(0))
        )
        shipped.signature = None  # the workers have shown that they hold the same model
        return torch.cat(parts)


def _losses(problem: Problem, request: Request) -> Tensor:
    return -problem.filter.run(request)[1].log_likelihood.sum(1)


def _on_worker(shipped: Fitted, request: Request) -> Tensor:
    return _losses(shipped.problem(), request)


class _Recorded:
    """Stands for an engine."""

    def __init__(self, engine: Engine, journal: Journal) -> None:
        self._engine, self._journal = engine, journal

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    def losses(self, work: Work) -> Sequence[Tensor]:
        return self._step("losses", work, partial(self._engine.losses, work))

    def expansion(self, work: Work, box: Box) -> Expansion:
        return Expansion(*self._step("expansion", work, partial(self._engine.expansion, work, box)))

    def _step(self, use: str, work: Work, compute: Callable[[], Sequence[Tensor]]) -> list[Tensor]:
        key = checksum(use, work.theta, work.job, work.schedule.jobs, work.settings)
        return [part.to(work.theta.device, copy=True) for part in self._journal.step(key, compute)]
