"""The loss of an ODE problem over whole parameter vectors, summed over experiments."""

from __future__ import annotations

import math
import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchsysid.core.box import Box
from torchsysid.core.free import FreeParameters
from torchsysid.core.options import count
from torchsysid.ode.engine import Engine, Expansion, Work, flag_unless_finite
from torchsysid.ode.kernel.layout import FAILURES, Settings
from torchsysid.ode.schedule import Schedule

#: The most lanes, and the most of their parameters, in one call of an engine.
LANES, ENTRIES = 2**20, 2**24


@dataclass(frozen=True, eq=False)
class Batch:
    """Some experiments, or some measured rows of the only one, by their sorted positions."""

    positions: np.ndarray
    of_rows: bool

    def __len__(self) -> int:
        return len(self.positions)


def shuffled(total: int, size: int, of_rows: bool, rng: np.random.Generator) -> list[Batch]:
    """Batches of ``size`` that together hold each of ``total`` rows or experiments once."""
    size = count("the batch size", size)
    order = rng.permutation(total)
    return [Batch(np.sort(order[first : first + size]), of_rows) for first in range(0, total, size)]


@dataclass(frozen=True, eq=False)
class Objective:
    """The model as it was when this was made, on some jobs of a schedule. Making one traces nothing.

    ``jobs`` is ``[J]`` for all candidates alike. Methods that take ``jobs`` accept ``[P, J]`` instead.
    """

    engine: Engine
    schedule: Schedule
    settings: Settings
    jobs: Tensor

    @property
    def free(self) -> FreeParameters:
        return self.engine.system.free

    @property
    def local_box(self) -> Box:
        """The box of the free entries of one experiment."""
        return self.free.local_box

    def changed(self, **changes: Any) -> Objective:
        """With another ``schedule``, or other ``jobs``, which may be a NumPy array."""
        if "jobs" in changes:
            changes["jobs"] = torch.as_tensor(changes["jobs"], device=self.jobs.device)
        return replace(self, **changes)

    def batches(self, size: int, rng: np.random.Generator) -> list[Batch]:
        """One shuffled pass: over the experiments where there are several, and otherwise over the rows."""
        of_rows = len(self.schedule.jobs) == 1
        return shuffled(len(self.schedule.source if of_rows else self.schedule.jobs), size, of_rows, rng)

    def on(self, batch: Batch | None) -> Objective:
        """The objective on one batch."""
        if batch is None:
            return self
        if batch.of_rows:
            return self.changed(schedule=self.schedule.only_rows(batch.positions))
        return self.changed(jobs=batch.positions)

    def loosened(self, rtol: float, steps: float) -> Objective:
        """With a tolerance no tighter than ``rtol``, and a budget of no more than ``steps``."""
        old = self.settings
        share = min(1.0, steps / old.steps)
        return replace(
            self,
            settings=Settings(
                max(rtol, old.rtol), old.atol, share * old.steps, share**0.5 * old.steps_per_stop
            ),
        )

    def work(self, theta: Tensor, jobs: Tensor | None = None) -> Work:
        """One lane for each candidate and job, the jobs running fastest."""
        jobs = self.jobs if jobs is None else jobs
        if jobs.ndim == 1 and len(self.schedule.jobs) == 1 and self.free.shared_only:
            return Work(theta, jobs.expand(len(theta)), self.schedule, self.settings)
        local = self.free.local(theta, self.schedule.experiments[jobs])
        return Work(local, jobs.expand(len(theta), -1).flatten(), self.schedule, self.settings)

    def losses(self, theta: Tensor) -> Tensor:
        """``[P, n] -> [P]``, infinite for a candidate that fails."""
        size = max(1, min(LANES, ENTRIES // max(1, self.free.index.shape[1])) // len(self.jobs))
        if len(theta) > size:
            return torch.cat([self.losses(part) for part in theta.split(size)])
        if not len(theta):
            return theta.new_zeros(0)
        return self._summed(*self.engine.losses(self.work(theta)))

    def differentiable(self, theta: Tensor) -> tuple[Tensor, Callable[[], Tensor]]:
        """The loss of one ``[n]`` vector, and a function that gives its gradient, which is zero if it fails."""
        lanes = self.engine.differentiable(self.work(theta[None]), self.local_box)

        loss = self._summed(lanes.loss, lanes.status)[0]

        def gradient() -> Tensor:
            if not math.isfinite(loss):
                return torch.zeros_like(theta)
            slopes = lanes.gradient().flatten()
            if len(self.jobs) > 1 or not self.free.shared_only:
                index = self.free.index[self.schedule.experiments[self.jobs], : self.free.directions]
                slopes = torch.zeros_like(theta).index_add_(0, index.flatten(), slopes)
            if not math.isfinite(slopes.sum()):  # zero keeps an optimizer's moments finite
                warnings.warn(
                    "the loss has no finite gradient at these parameters, so zero is given", stacklevel=2
                )
                return slopes.nan_to_num(0.0, 0.0, 0.0)
            return slopes

        return loss, gradient

    def _summed(self, loss: Tensor, status: Tensor) -> Tensor:
        each = loss.nan_to_num(torch.inf, torch.inf, torch.inf).masked_fill_(status != 0, torch.inf)
        return each if len(self.jobs) == 1 else each.view(-1, len(self.jobs)).sum(dim=1)

    def expansion(self, theta: Tensor, jobs: Tensor | None = None) -> Expansion:
        """The quadratic model of each candidate and job in its local entries: ``[P, J, ...]``."""
        parts = self.engine.expansion(self.work(theta, jobs), self.local_box)
        return Expansion(*(part.unflatten(0, (len(theta), -1)) for part in parts))

    def why_failed(self, theta: Tensor) -> str:
        """The reasons for which these candidates fail, with the number of solves for each."""
        loss, status = self.engine.losses(self.work(theta))
        counts = Counter(flag_unless_finite(loss, status).long().tolist())
        return "; ".join(
            f"in {n} of {len(loss)} solves, {FAILURES[k]}" for k, n in counts.most_common() if k in FAILURES
        )
