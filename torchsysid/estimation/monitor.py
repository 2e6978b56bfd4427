"""Budgets, history and the best point so far: what every method of fitting shares."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor

if TYPE_CHECKING:
    from torchsysid.estimation.objective import Objective

INTERRUPTED = "the fit was interrupted"
#: One of a fit's independent parts. Its outcome, made of arrays, depends on its number and the model alone.
Task = Callable[["Objective", "Monitor", int], Any]


class Stop(Exception):
    """Ends a fit before it has converged. Its text says why."""


class Finding(NamedTuple):
    """How a method ended.

    Attributes:
        theta: the estimate, as a whole parameter vector.
        ends: the sorted final losses of its independent starts, of which ``agreed`` reached the best.
        details: what only this method knows, for its report and its plots.
    """

    theta: Tensor
    converged: bool
    message: str
    ends: tuple[float, ...] = ()
    agreed: int = 0
    details: Any = None


@dataclass
class Monitor:
    """Methods call ``spend`` before they evaluate candidates, and ``offer`` with what they found.

    Attributes:
        best, loss: the best whole parameter vector so far, and its loss on all the data.
        history: ``(evaluations, loss)`` at each improvement.
        hint: until there is a best point, the best on a sample of the data, with its loss there.
    """

    max_evaluations: int | None = None
    evaluations: int = 0
    best: Tensor | None = None
    loss: float = math.inf
    history: list[tuple[int, float]] = field(default_factory=list)
    hint: tuple[Tensor | None, float] = (None, math.inf)

    @property
    def remaining(self) -> int:
        return 2**62 if self.max_evaluations is None else self.max_evaluations - self.evaluations

    def spend(self, count: int) -> None:
        """Count evaluations, or raise ``Stop`` if there is no room for them."""
        if count > self.remaining:
            raise Stop(f"the budget of {self.max_evaluations} evaluations was spent before the fit converged")
        self.evaluations += count

    def offer(self, theta: Tensor, loss: float) -> None:
        """Keep a point if it is the best so far."""
        if loss < self.loss:
            self.best, self.loss = theta, loss
            self.history.append((self.evaluations, loss))

    def in_turn(self, task: Task, objective: Objective, count: int) -> Iterator[Any]:
        """The outcomes of tasks 0 to ``count - 1``, for as long as the caller asks for them."""
        return (task(objective, self, number) for number in range(count))
