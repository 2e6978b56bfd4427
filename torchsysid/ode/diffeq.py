"""Solve a batch of lanes with torchdiffeq, so that no lane can harm another.

The batch shares its steps, which are chosen for its worst lane. It is solved piece by piece between the
times at which an input or the model switches. A lane that keeps the steps short, because it is stiff or
blows up, is dropped with the status ``STIFF``, for a solver that gives each lane its own steps.
"""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor

from torchsysid.compiler.lanes import retarget
from torchsysid.core.importing import library
from torchsysid.ode.eager import EagerSystem
from torchsysid.ode.engine import Work
from torchsysid.ode.kernel.control import absolute_tolerance, grows_back
from torchsysid.ode.kernel.driver import MARGIN
from torchsysid.ode.kernel.layout import (
    END,
    LONGEST_STEP,
    NOT_FINITE,
    ORIGIN,
    REGROWN,
    SEGMENT,
    SEGMENT_STOP,
    STIFF,
)

HUGE = 1e150  # a state or derivative beyond it has blown up
PATIENCE = 60  # short steps that one lane may cause
_tolerance = retarget(
    absolute_tolerance, {"where": torch.where, "larger": torch.maximum}, lambda function: function
)


def solve_with_torchdiffeq(eager: EagerSystem, work: Work, rows: int) -> tuple[Tensor, Tensor]:
    """The states ``[lanes, rows, n]``, and the statuses."""
    schedule, job = work.schedule, work.job.cpu().numpy()
    jobs, member = np.unique(job, return_inverse=True)
    times = schedule.rows[:, 0].cpu().numpy()[schedule.row_grid(job, rows)[0]]
    grid = np.unique(times)
    starts = schedule.segments[:, 0].cpu().numpy()
    knots = np.unique(
        np.concatenate([starts[a:b] for a, b in schedule.spans[jobs][:, [SEGMENT, SEGMENT_STOP]]])
    )
    knots = knots[knots <= grid[-1]]
    entered = torch.from_numpy(np.stack([schedule.segments_at(j, knots) for j in jobs], axis=1)[:, member])

    field = _Field(eager, work, float(grid[-1]))
    x = eager.initial(work.theta, schedule.segments[entered[0]])
    states = []
    for knot, t, end in zip(entered, knots, [*knots[1:], grid[-1]], strict=True):
        field.segment = schedule.segments[knot]
        x = eager.dosed(x, field.segment, field.segment[:, 0] == t)
        while t < end:
            x, stop = field.begin(x, t, end)
            inside = grid[np.searchsorted(grid, t) : np.searchsorted(grid, stop)]
            points = torch.from_numpy(np.unique(np.concatenate([[t], inside, [stop]]))).to(x.device)
            options = {
                "norm": field.norm,
                "first_step": field.step,
                "max_step": field.longest,
                "step_t": points[-1:],
            }
            path = library("torchdiffeq").odeint(
                field, x, points, rtol=0.0, atol=1.0, method="dopri5", options=options
            )
            states.append(path[len(points) - 1 - len(inside) : -1])
            x, t = path[-1], stop
    positions = torch.from_numpy(np.searchsorted(grid, times))
    status = field.status + REGROWN * (field.regrown & (field.status != STIFF))
    return torch.cat([*states, x[None]])[positions, torch.arange(len(job))[:, None]], status


class _Field:
    """The derivative that torchdiffeq sees, always finite, and the norm by which it judges a step."""

    def __init__(self, eager: EagerSystem, work: Work, span: float) -> None:
        self.eager, self.work, self.span, self.rate = eager, work, span, eager.rate_for(work.theta)
        jobs = work.schedule.jobs[work.job]
        self.origin, self.end, self.limit = jobs[:, ORIGIN], jobs[:, END], jobs[:, LONGEST_STEP]
        self.status, self.blame = torch.zeros_like(self.end), torch.zeros_like(self.end)
        self.live = self.broken = self.status == 0
        self.regrown, self.rising = ~self.live, ~self.live[:, None]
        self.segment = self.before = self.after = self.peak = torch.zeros(())
        self.step, self.longest, self.window, self.steps = 1e-3 * span, math.inf, (0.0, 0.0), 0

    def begin(self, x: Tensor, t: float, end: float) -> tuple[Tensor, float]:
        """Start a piece at ``t``. Returns the state, made finite, and where the piece stops."""
        fine = (x.abs() < HUGE).all(dim=1)
        self.status = self.status.masked_fill(~fine & (self.status == 0) & (t < self.end), NOT_FINITE)
        self.live = (self.status == 0) & (t < self.end)
        x = torch.where(fine[:, None], x, 0.0)
        margin = MARGIN * (float(self.origin.abs().max()) + t) + 1e-30 * self.span
        now = torch.full_like(self.end, t + margin)
        ahead = self.eager.ahead(self.work.theta, self.origin, now, x, self.segment, self.end)
        stop = min(end, t + margin + float(ahead.masked_fill(~self.live, math.inf).min()))
        if self.eager.timed:
            self.longest = float(self.limit.masked_fill(~self.live, math.inf).min())
        self.window = (t + margin, max(stop - margin, t + margin))
        return x, stop

    def __call__(self, t: Tensor, x: Tensor) -> Tensor:
        now = torch.full_like(self.end, min(max(float(t), self.window[0]), self.window[1]))
        rate = self.rate(self.origin, now, x, self.segment)
        fine = (rate.abs() < HUGE).all(dim=1)
        self.broken, self.after = self.broken | ~fine, x.detach()
        return torch.where((fine & self.live)[:, None], rate, 0.0)

    def callback_step(self, t: Tensor, x: Tensor, step: Tensor) -> None:
        self.before, self.step, self.steps = x.detach(), float(step), self.steps + 1
        self.peak = torch.maximum(self.peak.to(x), self.before.abs())
        self.live = self.live & (t < self.end)
        self.broken = torch.zeros_like(self.live)
        self.cornered = self.step < 1e-13 * float(t) + 1e-30 * self.span

    def norm(self, error: Tensor) -> Tensor:
        settings = self.work.settings
        size = torch.maximum(self.before.abs(), self.after.abs())
        largest = torch.maximum(size, self.peak).amax(dim=1, keepdim=True)
        floor = _tolerance(settings, self.peak, largest, 0.0) if settings.atol < 0 else settings.atol + 1e-300
        ratio = (error.detach() / (floor + settings.rtol * size)).square().mean(dim=1).sqrt()
        ratio = torch.where(self.live, ratio.nan_to_num(1e10, 1e10).masked_fill(self.broken, 1e10), 0.0)
        if self.step < self.span / 2000 or self.steps > settings.steps:
            guilty = ratio > max(0.1 * float(ratio.max()), 0.01)
            self.blame += guilty * (PATIENCE if self.cornered else 1)
            dropped = self.blame >= PATIENCE
            self.status = self.status.masked_fill(dropped & self.live, STIFF)
            self.live = self.live & ~dropped
        return ratio.masked_fill(~self.live, 0.0).max().clamp(min=1e-10)

    def callback_accept_step(self, t: Tensor, x: Tensor, step: Tensor) -> None:
        self.rising, back = grows_back(self.work.settings, self.before, self.after, self.peak, self.rising)
        self.regrown |= back.any(dim=1)
        if step > self.span / 2000:
            self.blame *= 0.5
