"""The loss as the searches of an ODE fit see it: on NumPy arrays, one local vector for each job.

A *point* has shape ``[J, local entries]`` and repeats the shared entries for each of its jobs. Work and
memory then grow in proportion to the experiments, even where each has parameters of its own.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from torchsysid.estimation.monitor import Monitor
from torchsysid.estimation.objective import Objective
from torchsysid.ode.engine import Work


@dataclass(frozen=True, eq=False)
class Surface:
    """Counts evaluations on ``monitor``. If ``complete``, the losses are on all the data and are offered to it.

    Methods take ``[K, J, local entries]`` points, on the objective's jobs or on their own ``[K, J]`` ``jobs``.
    """

    objective: Objective
    monitor: Monitor
    complete: bool = False
    sample: bool = False  # on a fair part of the data, so that its best point is worth keeping

    @cached_property
    def limits(self) -> tuple[np.ndarray, ...]:
        """The lower bounds, upper bounds, log-scale mask and unit widths of the free local entries."""
        box = self.objective.local_box
        return tuple(part.cpu().numpy() for part in (box.lower, box.upper, box.log, box.width))

    @cached_property
    def jobs(self) -> np.ndarray:
        return self.objective.jobs.cpu().numpy()

    @cached_property
    def sizes(self) -> tuple[np.ndarray, np.ndarray]:
        """For each job of the schedule: its number of measurements, and the sum of their weighted squares."""
        y, weights = self.objective.schedule.measurements()
        rows = torch.stack([(weights > 0).sum(1), (y * weights).square().sum(1)]).cpu().numpy()
        running = np.concatenate([np.zeros((2, 1)), rows.cumsum(axis=1)], axis=1)
        spans = self.objective.schedule.spans
        count, energy = running[:, spans[:, 1]] - running[:, spans[:, 0]]
        return count, energy

    @property
    def likelihood(self) -> bool:
        return self.objective.engine.system.likelihood

    @property
    def edged(self) -> bool:
        """Whether it is a likelihood whose support moves with the parameters."""
        return self.objective.engine.system.edged

    def summed(self, values: np.ndarray) -> np.ndarray:
        """``[J, D]`` with each shared entry summed over the jobs."""
        return np.where(self.objective.free.own, values, values.sum(axis=0))

    def on_part(self, **changes: object) -> Surface:
        """With other ``jobs`` or another ``schedule``."""
        return Surface(self.objective.changed(**changes), self.monitor)

    def beginning(self, share: float) -> Surface:
        """On this share of each job's rows, from the first on."""
        return self.on_part(schedule=self.objective.schedule.beginning(share))

    def loosened(self, rtol: float, steps: float) -> Surface:
        return replace(self, objective=self.objective.loosened(rtol, steps))

    def point_of(self, whole: Tensor) -> np.ndarray:
        """``[K, n]`` whole vectors as points."""
        local = self.objective.work(whole).theta
        return local.reshape(len(whole), len(self.jobs), -1).cpu().numpy().copy()

    def whole_of(self, points: np.ndarray) -> Tensor:
        """Points as ``[K, n]`` whole vectors. Entries that no job sees keep the model's values."""
        free = self.objective.free
        entries = torch.from_numpy(points[..., : free.directions].reshape(len(points), -1).copy()).to(
            free.device
        )
        if free.shared_only:
            return entries[:, : free.size]
        whole = free.values().repeat(len(points), 1)
        whole[
            :,
            free.index[self.objective.schedule.experiments[self.objective.jobs], : free.directions].flatten(),
        ] = entries
        return whole

    def losses(self, points: np.ndarray, jobs: np.ndarray | None = None) -> np.ndarray:
        """``[K]``, infinite for a point that fails."""
        loss, status = self.objective.engine.losses(self._work(points, jobs))
        return self._totals(points, jobs, loss, status)

    def expansions(self, points: np.ndarray, jobs: np.ndarray | None = None) -> tuple[np.ndarray, ...]:
        """The losses ``[K]``, and each job's gradient ``[K, J, D]`` and curvature ``[K, J, D, D]``."""
        parts = self.objective.engine.expansion(self._work(points, jobs), self.objective.local_box)
        gradient, curvature = (
            part.cpu().numpy().reshape(points.shape[:2] + part.shape[1:]) for part in parts[1:3]
        )
        losses = self._totals(points, jobs, parts.loss, parts.status)
        losses[~np.isfinite(gradient.sum(axis=(1, 2)) + curvature.sum(axis=(1, 2, 3)))] = np.inf
        return losses, gradient, curvature

    def _work(self, points: np.ndarray, jobs: np.ndarray | None) -> Work:
        self.monitor.spend(len(points) if jobs is None else -(-jobs.size // len(self.jobs)))
        lanes = (
            np.tile(self.jobs, len(points)) if jobs is None else jobs.reshape(-1),
            points.reshape(-1, points.shape[2]),
        )
        job, theta = (
            torch.from_numpy(np.ascontiguousarray(part)).to(self.objective.free.device) for part in lanes
        )
        return Work(theta, job, self.objective.schedule, self.objective.settings)

    def _totals(
        self, points: np.ndarray, jobs: np.ndarray | None, loss: Tensor, status: Tensor
    ) -> np.ndarray:
        totals = (
            np.where(status.cpu().numpy() == 0, loss.cpu().numpy(), np.inf)
            .reshape(len(points), -1)
            .sum(axis=1)
        )
        totals[~np.isfinite(totals)] = np.inf
        best = int(totals.argmin())
        if self.complete and jobs is None and totals[best] < self.monitor.loss:
            self.monitor.offer(self.whole_of(points[best : best + 1])[0], float(totals[best]))
        elif self.sample and self.monitor.best is None and totals[best] < self.monitor.hint[1]:
            self.monitor.hint = self.whole_of(points[best : best + 1])[0], float(totals[best])
        return totals
