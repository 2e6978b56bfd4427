"""What surrounds a fit: its time limit, callback, progress bar, checkpoint and workers."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchsysid.core.free import FreeParameters
from torchsysid.estimation.monitor import Monitor, Stop, Task
from torchsysid.estimation.objective import Objective
from torchsysid.estimation.parallel import in_order
from torchsysid.estimation.progress import Bar
from torchsysid.estimation.storage.checkpoint import Journal, checksum
from torchsysid.estimation.uncertainty.fitted import Fitted


class Progress(NamedTuple):
    """What a callback is told: the best point so far, its loss, and what has been spent."""

    params: dict[str, Tensor]
    loss: float
    evaluations: int
    seconds: float


@dataclass(kw_only=True)
class Supervisor(Monitor):
    """The monitor of a user's fit. ``shipped`` is the problem as it travels to the executor's workers."""

    free: FreeParameters
    bar: Bar
    max_seconds: float | None = None
    callback: Callable[[Progress], Any] | None = None
    journal: Journal | None = None
    executor: Executor | None = None
    shipped: Fitted | None = None
    started: float = field(default_factory=time.monotonic)

    def spend(self, count: int) -> None:
        if self.journal is not None and self.journal.replaying:
            self.started = time.monotonic()  # or a fit with a time limit might never get past its journal
        elif self.max_seconds is not None and time.monotonic() - self.started > self.max_seconds:
            raise Stop(f"the time limit of {self.max_seconds:g} s was reached before the fit converged")
        super().spend(count)
        self.bar.show(self.evaluations, f"loss {self.loss:.6g}" if self.loss < math.inf else "")

    def offer(self, theta: Tensor, loss: float) -> None:
        improves = loss < self.loss
        super().offer(theta, loss)
        if improves and self.callback is not None and not (self.journal and self.journal.replaying):
            seconds = time.monotonic() - self.started
            answer = self.callback(Progress(self.free.split(theta.clone()), loss, self.evaluations, seconds))
            # Only a yes counts, not whatever a lambda's last call happens to return.
            if (answer.tolist() if isinstance(answer, Tensor | np.bool_) else answer) is True:
                raise Stop("the callback stopped the fit")

    def in_turn(self, task: Task, objective: Objective, count: int) -> Iterator[Any]:
        """Workers run all the tasks ahead of need. Taken in order, they give what this process would."""
        remote: Iterator[tuple[Any, Monitor]] | None = None

        def run(number: int) -> dict[str, Any]:
            nonlocal remote
            if self.shipped is not None and remote is None:
                job = partial(_run_apart, self.shipped, task, self.remaining)
                remote = in_order(self.executor, job, range(number, count), waiting=lambda: self.spend(0))
            outcome, used = (None, None) if remote is None else next(remote)
            if used is None or outcome is None or used.evaluations > self.remaining:
                outcome = task(objective, self, number)  # here it also meets the end of the budget
            else:
                self._absorb(used)
            state = {"evaluations": self.evaluations, "best": self.best, "loss": self.loss}
            return {"outcome": outcome, "history": list(self.history), **state}

        for number in range(count):
            compute, key = partial(run, number), checksum(number, self.max_evaluations)
            step = compute() if self.journal is None else self.journal.step(key, compute)
            self.evaluations, self.loss = step["evaluations"], step["loss"]
            self.best = None if step["best"] is None else step["best"].to(self.free.device)
            self.history = [(evaluations, loss) for evaluations, loss in step["history"]]
            yield step["outcome"]

    def _absorb(self, used: Monitor) -> None:
        before = self.evaluations
        self.history += [(before + at, loss) for at, loss in used.history[:-1] if loss < self.loss]
        if used.best is not None:
            self.evaluations = before + used.history[-1][0]
            self.offer(used.best, used.loss)
        self.evaluations = before + used.evaluations


def _run_apart(shipped: Fitted, task: Task, budget: int, number: int) -> tuple[Any, Monitor]:
    monitor = Monitor(budget)
    try:
        with torch.no_grad():
            return task(shipped.problem().objective(), monitor, number), monitor
    except Stop:
        return None, monitor
