"""A model and its data, as a loss that any optimizer can minimise."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from torchsysid.core.free import FreeParameters
from torchsysid.data.table import Data
from torchsysid.estimation import support
from torchsysid.estimation.closure import Closure
from torchsysid.estimation.objective import Batch, Objective, shuffled
from torchsysid.models.base import Model
from torchsysid.models.ode import ODE
from torchsysid.ode.solver import MAX_STEPS, RTOL, Solver, settings_for, signature
from torchsysid.ode.system import System
from torchsysid.ode.tracers import Tracers

if TYPE_CHECKING:
    from torchsysid.filtering.likelihood import FilterLikelihood

ENGINES = ("auto", "compiled", "torch")


def check_arguments(model: Any, data: Any, engine: str) -> None:
    """Raise unless these are a model, data and the name of an engine."""
    if not isinstance(model, Model):
        hint = f" Create it first: {model.__name__}()" if isinstance(model, type) else ""
        raise TypeError(
            f"the model must be an instance of a subclass of sysid.ODE or sysid.StateSpace, not {model!r}.{hint}"
        )
    if not isinstance(data, Data):
        raise TypeError(
            f"data must be a sysid.Data, not {type(data).__name__}. "
            "Use sysid.Data(table, time=...) or sysid.read_csv(path, time=...)"
        )
    if engine not in ENGINES:
        raise ValueError(f"engine must be one of {ENGINES}, not {engine!r}")


class Problem:
    """The loss of a model on data: a weighted sum of squares, or a negative log-likelihood.

    The model is read anew at every call, so any change to it counts at once.

    Args:
        engine: ``"compiled"``, ``"torch"``, or ``"auto"`` for the compiled one wherever it can be had.
        rtol, atol: the ODE solver's tolerances. By default ``atol`` follows the size of each state.
        max_steps: the ODE solver's budget for one candidate and experiment. Each row and each change of an
            input adds a thousandth of it.
        particles: for a ``StateSpace``.
        seed: for the order of batches and the noise of a particle filter.
    """

    def __init__(
        self,
        model: Any,
        data: Data,
        *,
        engine: str = "auto",
        rtol: float = RTOL,
        atol: float | None = None,
        max_steps: int = MAX_STEPS,
        particles: int = 1000,
        seed: int | None = None,
    ) -> None:
        check_arguments(model, data, engine)
        self.model, self.data, self.seed = model, data, seed
        self._wanted, self._particles = engine, particles
        self._settings = settings_for(rtol, atol, max_steps)
        self._shuffler = np.random.default_rng(None if seed is None else seed % 2**64)
        self._signature: Any = None
        self.free.check()
        _ = self.engine  # faults of the model show now
        if isinstance(model, ODE):
            if hasattr(model, "observe"):
                support.check_ode(self.objective(), data)
        elif complaint := self.filter.impossible_measurement():
            raise ValueError(complaint)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_built"} | {"_signature": None}

    def _current(self) -> Any:
        """The free parameters and the solver or filter, made again if the model's declarations changed."""
        now = signature(self.model)
        if now != self._signature:
            free = FreeParameters(self.model, self.data.experiments)
            if isinstance(self.model, ODE):
                tracers = Tracers(System(self.model, free, bool(self.data.sd)), measured=True)
                backend: Any = Solver(tracers, self.data, self._wanted, self._settings)
            else:
                from torchsysid.filtering.likelihood import FilterLikelihood

                options: Any = {"engine": self._wanted, "particles": self._particles, "seed": self.seed}
                backend = FilterLikelihood(self.model, self.data, free, **options)
            self._built, self._signature = (free, backend), now
        return self._built

    @property
    def free(self) -> FreeParameters:
        """How the model's free parameters map to vectors."""
        return self._current()[0]  # type: ignore[no-any-return]

    @property
    def filter(self) -> FilterLikelihood:
        """The particle filter of a ``StateSpace``."""
        return self._current()[1]  # type: ignore[no-any-return]

    @property
    def names(self) -> list[str]:
        """The free entries in registration order, such as ``"growth"`` and ``"x0[1]"``."""
        return list(self.free.names)

    @property
    def bounds(self) -> Tensor:
        """``[2, n]``: the lower and the upper bound of each free entry."""
        box = self.free.box()
        return torch.stack([box.lower, box.upper])

    @property
    def engine(self) -> str:
        """``"compiled"`` or ``"torch"``: the engine that takes the model as it is now."""
        return self.objective().engine.name if isinstance(self.model, ODE) else self.filter.engine

    def objective(self, batch: Batch | None = None) -> Objective:
        """The loss of an ODE model as it is now, for many calls that need not look at the model again."""
        solver: Solver = self._current()[1]
        objective = Objective(solver.engine(), solver.schedule, solver.settings, solver.schedule.numbers)
        return objective if batch is None else objective.on(_checked(batch))

    def loss(self, batch: Batch | None = None) -> Tensor:
        """The loss at the model's parameters, infinite if it fails there. An ODE's has a gradient."""
        if not (isinstance(self.model, ODE) and torch.is_grad_enabled()):
            return self.losses(self.free.values()[None], batch)[0]
        objective = self.objective(batch)
        return _Loss.apply(objective, *objective.free.tensors)  # type: ignore[no-any-return]

    def losses(self, theta: Any, batch: Batch | None = None, *, seeds: Tensor | None = None) -> Tensor:
        """``[P, n]`` physical values, in the order of ``names`` -> ``[P]``, infinite for a candidate that fails.

        A particle filter draws fresh noise for each candidate, or takes it from ``seeds``, ``[P]`` integers.
        """
        free = self.free
        theta = torch.as_tensor(theta, dtype=torch.float64, device=free.device).detach()
        if theta.ndim != 2 or theta.shape[1] != free.size:
            raise ValueError(
                f"theta must have shape [candidates, {free.size}], with a column for each of "
                f"{free.names[:20]}, but it has shape {list(theta.shape)}"
            )
        if isinstance(self.model, ODE):
            return self.objective(batch).losses(theta)
        experiments = None if batch is None else torch.from_numpy(_checked(batch).positions)
        return self.filter.losses(theta, experiments, seeds=seeds)

    def batches(self, size: int) -> list[Batch]:
        """One shuffled pass: over the experiments where there are several, and otherwise over the rows."""
        if isinstance(self.model, ODE):
            return self.objective().batches(size, self._shuffler)
        if len(self.data.experiments) == 1:
            raise ValueError(
                "a single StateSpace series cannot be split into batches, because each row's likelihood depends "
                "on all the rows before it. Use the whole data, or several experiments"
            )
        return shuffled(len(self.data.experiments), size, False, self._shuffler)

    def closure(self, batch: Batch | None = None) -> Closure:
        """A closure for any ``torch.optim`` optimizer. It zeroes the gradients and calls ``backward()``."""
        return Closure(self, batch)


def _checked(batch: Any) -> Batch:
    if not isinstance(batch, Batch):
        raise TypeError(f"batch must be one of those that problem.batches(size) returns, not {batch!r}")
    return batch


class _Loss(torch.autograd.Function):
    """The gradient is that at the values which gave the loss."""

    @staticmethod
    def forward(ctx: Any, objective: Objective, *parameters: Tensor) -> Tensor:
        loss, ctx.gradient = objective.differentiable(objective.free.values())
        ctx.free = objective.free
        return loss.clone()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, weight: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.free.split(weight * ctx.gradient()).values()
