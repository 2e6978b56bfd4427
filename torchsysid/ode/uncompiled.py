"""Run the kernel's steppers as plain Python on NumPy lanes, for any model that torch can call."""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchsysid.compiler.lanes import Values, retarget
from torchsysid.ode.eager import EagerSystem
from torchsysid.ode.engine import Work
from torchsysid.ode.kernel.driver import Tables, integrate
from torchsysid.ode.kernel.layout import END, Layout


def solve_uncompiled(eager: EagerSystem, work: Work, rows: int, implicit: bool) -> tuple[Tensor, Tensor]:
    """The states ``[lanes, rows, n]``, and the statuses."""
    count, n, schedule = len(work.theta), eager.system.n, work.schedule
    model = _Routines(eager, work, implicit)
    out, status = np.zeros((count, rows, n)), np.zeros(count)
    tensors = (work.job.double(), schedule.jobs, schedule.rows, schedule.segments)
    job, jobs, row_table, segments = (tensor.cpu().numpy().reshape(-1) for tensor in tensors)
    tables = Tables(None, job, jobs, row_table, segments, out.reshape(-1), status, rows * n, [0])
    routines = [model.start, model.rate, model.measure, model.dose, model.ahead, model.jacobian]
    w = _Workspace(np.zeros((model.m.length, count)))
    with np.errstate(all="ignore"), torch.no_grad():
        lanes = np.arange(count, dtype=np.float64).view(Values)
        _kernel(implicit)(model.m, work.settings, routines, w, None, tables, lanes, lanes >= 0)
    return torch.from_numpy(out).to(work.theta.device), torch.from_numpy(status).to(work.theta.device)


@cache
def _kernel(implicit: bool) -> Any:
    return retarget(integrate, {"IMPLICIT": implicit}, lambda function: function)


class _Workspace:
    """Hands out copies, because a kernel takes lanes for values."""

    def __init__(self, array: np.ndarray) -> None:
        self.array = array

    def __getitem__(self, position: int) -> np.ndarray:
        return self.array[position].copy().view(Values)

    def __setitem__(self, position: int, value: np.ndarray) -> None:
        self.array[position] = value

    def read(self, position: int, count: int, like: Tensor) -> Tensor:
        return torch.from_numpy(self.array[position : position + count].T.copy()).to(like.device)

    def write(self, position: int, values: Tensor) -> None:
        values = values.reshape(len(values), -1)
        self.array[position : position + values.shape[1]] = values.detach().cpu().numpy().T


class _Routines:
    """The routines of ``kernel.layout``, without sensitivities."""

    def __init__(self, eager: EagerSystem, work: Work, implicit: bool) -> None:
        self.eager, self.theta, self.span = eager, work.theta.detach(), work.schedule.jobs[work.job, END]
        self.algebraic = eager.system.declared.algebraic
        self.m = Layout.plan(
            n=eager.system.n,
            directions=0,
            parameters=0,
            segment_width=work.schedule.segments.shape[1],
            row_width=work.schedule.rows.shape[1],
            values=eager.system.n,
            store=True,
            implicit=implicit,
            algebraic=bool(self.algebraic),
            breaks=True,
            timed=eager.timed,
        )

    def _segment(self, w: _Workspace) -> Tensor:
        return w.read(self.m.segment, self.m.segment_width, self.theta)

    def _point(self, w: _Workspace, t: int, x: int) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        origin, time = (w.read(position, 1, self.theta)[:, 0] for position in (self.m.origin, t))
        return self.theta, origin, time, w.read(x, self.m.n, self.theta), self._segment(w)

    def start(self, w: _Workspace, c: None, at: int) -> None:
        w.write(at, self.eager.initial(self.theta, self._segment(w)))
        for i in range(self.m.n):
            w.array[self.m.mass + i] = i not in self.algebraic

    def rate(self, w: _Workspace, c: None, at: int) -> None:
        w.write(at, self.eager.rate(*self._point(w, self.m.t, self.m.y)))

    def measure(self, w: _Workspace, c: None, at: int) -> None:
        w.write(self.m.out, w.read(self.m.y, self.m.n, self.theta))

    def dose(self, w: _Workspace, c: None, at: int) -> None:
        x, gate = w.read(self.m.x, self.m.n, self.theta), w.read(self.m.gate, 1, self.theta)[:, 0]
        w.write(self.m.x, self.eager.dosed(x, self._segment(w), gate))

    def ahead(self, w: _Workspace, c: None, at: int) -> None:
        w.write(self.m.ahead, self.eager.ahead(*self._point(w, self.m.t, self.m.y), self.span))

    def jacobian(self, w: _Workspace, c: None, at: int) -> None:
        theta, origin, t, x, segment = self._point(w, self.m.base_time, self.m.x)
        point = torch.cat([x, t[:, None]], dim=1)

        def rate(points: Tensor) -> Tensor:
            copies = len(points) // len(theta)
            a, b, c = (part.repeat_interleave(copies, dim=0) for part in (theta, origin, segment))
            return self.eager.rate(a, b, points[:, -1], points[:, :-1], c)

        slopes = None if self.eager.escaped else _by_autograd(rate, point)
        if slopes is None or self.eager.escaped or not slopes.isfinite().all():
            sizes = torch.maximum(x.abs(), 1e-3 * x.abs().amax(dim=1, keepdim=True).clamp(min=1e-100))
            reach = torch.cat([1e-5 * sizes, 1e-9 * (self.span + origin.abs())[:, None]], dim=1)
            rough = _by_differences(rate, point, reach)
            slopes = (
                rough
                if slopes is None or self.eager.escaped
                else torch.where(slopes.isfinite(), slopes, rough)
            )
        w.write(self.m.jacobian, slopes[..., :-1])
        w.write(self.m.drift, slopes[..., -1])


def _by_autograd(rate: Any, point: Tensor) -> Tensor:
    """``[lanes, n, n + 1]``. Copy i of each lane gives row i."""
    n = point.shape[1] - 1
    with torch.inference_mode(False), torch.enable_grad():
        points = point.repeat_interleave(n, dim=0).requires_grad_()
        picked = rate(points).view(-1, n, n).diagonal(dim1=1, dim2=2).sum() + 0 * points[:, -1].sum()
        return torch.autograd.grad(picked, points)[0].view(-1, n, n + 1)


def _by_differences(rate: Any, point: Tensor, reach: Tensor) -> Tensor:
    """``[lanes, n, n + 1]``, of second order, and one-sided so as not to cross zero or the last switch."""
    size = point.shape[1]
    reach = torch.where(point < 0, -reach, reach)
    shifts = torch.cat([torch.zeros_like(point)[:, None], reach.diag_embed(), 2 * reach.diag_embed()], dim=1)
    values = rate((point[:, None] + shifts).flatten(0, 1)).view(len(point), 1 + 2 * size, -1)
    near, far = (values[:, 1:] - values[:, :1]).chunk(2, dim=1)
    return ((4 * near - far) / (2 * reach[..., None])).mT
