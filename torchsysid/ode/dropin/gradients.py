"""The solve as a node of autograd."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchsysid.compiler.tracing import lock
from torchsysid.ode.adjoint.reverse import Cells
from torchsysid.ode.dropin.forward import Job, SolveError, check
from torchsysid.ode.dropin.request import is_transformed

#: The most states and parameters for which a stiff member's gradient comes from implicit sensitivities.
MAX_DIRECTIONS = 200
#: A gradient jumps where the derivative has a kink, so it gets tighter tolerances, while that is cheap.
KINK_DOUBT, FEW_KINKS = 10.0, 16


def solve(job: Job, y0: Tensor) -> tuple[Tensor, np.ndarray]:
    """The solution, with the shape and dtype of ``y0`` at each time, and the members that were stiff."""
    states, stiff = job.rows("states", job.theta)
    out = np.empty((job.grid.length, *y0.shape), np.float32 if y0.dtype == torch.float32 else np.float64)
    if job.field.order is None:
        out.reshape(len(out), -1, job.field.n)[:] = states.swapaxes(0, 1)
    else:
        out.reshape(len(out), -1)[:, job.field.order] = states.swapaxes(0, 1)
    return torch.from_numpy(out), stiff


class Solve(torch.autograd.Function):
    """``apply(job, in_torch, t, y0, *captured)``. ``in_torch`` gives the gradients that need torch."""

    @staticmethod
    def forward(ctx: Any, job: Job, in_torch: Any, t: Tensor, y0: Tensor, *captured: Tensor) -> Tensor:
        ctx.job, ctx.in_torch, ctx.shapes = job, in_torch, [tensor.shape for tensor in captured]
        ctx.save_for_backward(t, y0, *captured)
        out, ctx.stiff = solve(job, y0)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        if torch.is_grad_enabled() or is_transformed() or torch._C._functorch.is_legacy_batchedtensor(grad):
            return None, None, *ctx.in_torch(ctx.saved_tensors, grad)
        job: Job = ctx.job
        field, needs = job.field, ctx.needs_input_grad
        given = grad.numpy().reshape(job.grid.length, -1)
        given = given.reshape(len(given), -1, field.n) if field.order is None else given[:, field.order]
        lanes, shared = _pull_back(job, given, ctx.stiff)
        start = lanes[:, : field.n]

        for_t = for_y0 = None
        if needs[2]:
            slopes = job.rows("slopes", job.theta)[0]
            later = np.einsum("tmi,mti->t", given[1:], slopes[:, 1:])
            for_t = torch.from_numpy(np.append(-np.vdot(start, slopes[:, 0]), later))
        if needs[3]:
            flat = (start + given[0]).reshape(-1)
            if field.order is not None:
                flat[field.order.reshape(-1)] = flat.copy()
            for_y0 = torch.from_numpy(flat.reshape(grad.shape[1:]))

        values = np.zeros(len(job.values))
        values[field.targets] = shared
        if field.own.size:
            np.add.at(values, field.own, lanes[:, field.n :])
        parts, first = [], field.places["g"]
        for shape in ctx.shapes:
            parts.append(torch.from_numpy(values[first : first + shape.numel()].reshape(shape).copy()))
            first += shape.numel()
        return None, None, for_t, for_y0, *parts


def _pull_back(job: Job, given: np.ndarray, stiff: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The gradient for each member's state and own values, and that for the field's shared values."""
    field = job.field
    # Sensitivities miss jumps and cost a solve for each parameter, so those members take many short steps.
    can_be_implicit = not field.jumps and field.width + len(field.shared) <= MAX_DIRECTIONS
    hard = np.zeros(field.count, dtype=bool)
    if can_be_implicit and len(stiff):
        hard[stiff] = True
    else:
        lanes, shared, status = _sweep_back(job, job.theta, given)
        if not status.any():
            return lanes, shared
        if not can_be_implicit and len(stiff):
            raise SolveError(
                "odeint could not compute the gradient: the function is very stiff, and "
                + (
                    "has a jump that moves. Smooth it, as with torch.sigmoid"
                    if field.jumps
                    else f"has {MAX_DIRECTIONS} or more states and parameters. Freeze some parameters"
                )
            )
        if not can_be_implicit:
            check(status, "gradient")
        hard = status != 0

    lanes, shared = np.empty((field.count, field.width - 1)), np.zeros(len(field.shared))
    if not hard.all():
        lanes[~hard], shared, status = _sweep_back(job, job.theta[~hard], given[:, ~hard])
        if status.any():
            hard[:], shared[:] = True, 0.0
    theta = np.hstack([job.theta[hard], np.tile(job.values[field.targets], (hard.sum(), 1))])
    rows = job.rows("sensitivities", theta, implicit=True)[0].reshape(
        len(theta), job.grid.length, -1, field.n
    )
    # Each row holds the states, and then their sensitivities for the 1 that leads the parameters.
    gradient = np.einsum("tmi,mtdi->md", given[1:, hard], rows[:, 1:, 2:])
    lanes[hard] = gradient[:, : field.width - 1]
    return lanes, shared + gradient[:, field.width - 1 :].sum(axis=0)


def _sweep_back(job: Job, theta: np.ndarray, given: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The gradient of ``sum(given * states)``, both ``[times, lanes, n]``, over all times but the first.

    Returns its part for each lane's state and own values, its part for ``field.shared``, and the statuses.
    It is garbage if any lane failed.
    """
    field, grid = job.field, job.grid
    with lock:
        reverse = field.reverse
    if 0 < field.kinks <= FEW_KINKS and not field.jumps:
        job = job.tighter(KINK_DOUBT)
    cells = Cells(grid.later, np.ascontiguousarray(given, dtype=np.float64), len(theta) * field.n, field.n)
    lanes = job.values, theta, np.zeros(len(theta)), grid.ends[field.timed]
    return job.quickly(lambda job: reverse(*lanes, job.settings, cells))
