"""Solve the members of one call."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from torchsysid.compiler.native import WIDTH
from torchsysid.ode.dropin.field import Field
from torchsysid.ode.dropin.request import Grid, Request
from torchsysid.ode.dropin.sites import Traced
from torchsysid.ode.kernel.layout import NOT_FINITE, STIFF, Settings
from torchsysid.ode.launch import launch

#: The error estimate of a step across a jump can be this much too small.
JUMP_DOUBT = 100.0
#: Steps that are over too soon to need interrupting.
QUICK_STEPS = 5_000.0

Result = TypeVar("Result", bound=tuple[np.ndarray, ...])


class SolveError(RuntimeError, AssertionError):
    """``odeint`` could not reach the last time. It is an ``AssertionError`` too, as torchdiffeq's is."""


class Job(NamedTuple):
    """One call's numbers, copied, so that later changes to the user's tensors do not reach its gradient."""

    field: Field
    grid: Grid
    settings: Settings
    values: np.ndarray  # the shared values
    theta: np.ndarray  # [members, field.width]

    @classmethod
    def of(cls, request: Request, traced: Traced, y0: Tensor) -> Job:
        field = traced.field
        values = np.concatenate(
            [traced.constants, *[x.numpy(force=True) for x in traced.captured]], axis=None
        )
        state = y0.numpy(force=True)
        theta = np.empty((field.count, field.width))
        theta[:, 0] = 1.0
        theta[:, 1 : 1 + field.n] = (
            state.reshape(-1, field.n) if field.order is None else state.take(field.order)
        )
        if field.own.size:
            theta[:, 1 + field.n :] = values[field.own]
        job = cls(field, request.grid, request.settings, values, theta)
        return job.tighter(JUMP_DOUBT) if field.jumps else job

    def tighter(self, factor: float) -> Job:
        """The same with tolerances this many times as small."""
        rtol, atol, *steps = self.settings
        return self._replace(settings=Settings(max(rtol / factor, 2e-15), atol / factor, *steps))

    def rows(self, use: str, theta: np.ndarray, implicit: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """``[lanes, times, stored]`` from one of the field's programs, and the lanes that were stiff."""
        out, status = self.quickly(lambda job: job._launch(use, implicit, theta))
        stiff = status.nonzero()[0]
        if len(stiff):
            stiff = np.flatnonzero(status == STIFF)
            if len(stiff):
                out[stiff], status[stiff] = self._launch(use, True, theta[stiff])
            check(status, "solution" if use == "states" else "gradient")
        return out.reshape(len(theta), self.grid.length, -1), stiff

    def quickly(self, attempt: Callable[[Job], Result]) -> Result:
        """Try a few members with few steps first, since a solve that may last long needs a thread of its own,
        to leave this one free for Ctrl-C. ``attempt`` returns the statuses last."""
        if self.field.count <= WIDTH and self.settings.steps > QUICK_STEPS:
            rtol, atol, _, per_stop = self.settings
            result = attempt(self._replace(settings=Settings(rtol, atol, QUICK_STEPS, per_stop)))
            if not result[-1].any():
                return result
        return attempt(self)

    def _launch(self, use: str, implicit: bool, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        out, status = launch(
            self.field.program(use, implicit),
            torch.from_numpy(self.values),
            torch.from_numpy(theta),
            torch.from_numpy(np.zeros(len(theta))),
            self.grid.schedules[self.field.timed],
            self.settings,
            self.grid.length,
        )
        return out.numpy(), status.numpy()


def check(status: np.ndarray, what: str) -> None:
    """Raise unless every lane was solved."""
    failed = status.nonzero()[0]
    if not len(failed):
        return
    if status[failed[0]] == NOT_FINITE:
        cause = "the state or its derivative blew up or became NaN, or a check in the function failed"
    else:
        cause = (
            "the solver ran out of steps. Smooth any switch that chatters, shorten the span of time, or "
            "loosen rtol, atol or max_num_steps"
        )
    where = (
        f" for {len(failed)} of {len(status)} members (the first is {failed[0]})" if len(status) > 1 else ""
    )
    raise SolveError(f"odeint could not compute the {what}{where}: {cause}")
