"""``odeint``: compile the call, or hand it over."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from torchsysid.compiler.errors import KeptTensor, TooLarge, Unsupported, step_aside
from torchsysid.ode.dropin.forward import Job
from torchsysid.ode.dropin.gradients import Solve, solve
from torchsysid.ode.dropin.handover import hand_over
from torchsysid.ode.dropin.higher import InTorch, split
from torchsysid.ode.dropin.request import Request, read
from torchsysid.ode.dropin.sites import Traced, source_of, traced

_warned: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def odeint(
    func: Callable[..., Any],
    y0: Tensor | tuple[Tensor, ...],
    t: Tensor,
    *,
    rtol: Any = 1e-7,
    atol: Any = 1e-9,
    method: str | None = None,
    options: Mapping[str, Any] | None = None,
    event_fn: Callable[..., Tensor] | None = None,
) -> Any:
    """Solve ``dy/dt = func(t, y)`` from ``y(t[0]) = y0``. It replaces ``torchdiffeq.odeint``.

    The function is compiled and solved in float64. Gradients reach ``y0``, ``t`` and every tensor that the
    function reads. What cannot be compiled, or would not gain, runs on torchdiffeq: fixed-step methods,
    events, callbacks, large networks and devices other than the CPU.

    Args:
        func: a module or any other callable that returns the derivative, shaped like ``y``.
        y0: a tensor of any shape, or a tuple of them.
        t: strictly increasing or decreasing times, ``[T]``.
        rtol, atol: the tolerances for a step. Each member of a batch is held to them.
        method, options, event_fn: as in torchdiffeq. Any adaptive method means the compiled solver.

    Returns:
        ``[T, *y0.shape]``, or a tuple of such tensors. With ``event_fn``, the time of the event comes first.

    Raises:
        SolveError: if the solution blows up or needs too many steps.
    """
    is_tuple, reason = isinstance(y0, tuple), None
    request = read(func, y0, t, rtol, atol, method, options) if event_fn is None else None
    if request is not None:
        try:
            found = traced(func, request, is_tuple)
        except TooLarge:
            pass
        except Unsupported as refusal:
            reason = str(refusal)
        except KeptTensor:
            raise
        except Exception as error:  # if the function is at fault, torchdiffeq raises it again, on real values
            reason = f"cannot trace the function, which raised {error!r}"
        else:
            inputs = (t, *request.parts)
            tracked = torch.is_grad_enabled() and bool(found.captured or any(x.requires_grad for x in inputs))
            if not (tracked and found.cut):
                in_torch = InTorch(func, request, is_tuple, found, options) if tracked else None
                return _compiled(request, found, t, is_tuple, in_torch)
            reason = str(found.cut)
    result = hand_over(func, y0, t, rtol=rtol, atol=atol, method=method, options=options, event_fn=event_fn)
    if reason is not None:
        owner = func if isinstance(func, nn.Module) else source_of(func)
        if id(owner) not in _warned:
            step_aside(reason, "torchdiffeq")
            _warned[id(owner)] = owner
    return result


def _compiled(request: Request, found: Traced, t: Tensor, is_tuple: bool, in_torch: InTorch | None) -> Any:
    y0 = torch.cat([part.reshape(-1) for part in request.parts]) if is_tuple else request.parts[0]
    job = Job.of(request, found, y0)
    out = solve(job, y0)[0] if in_torch is None else Solve.apply(job, in_torch, t, y0, *found.captured)
    return split(out, request.parts) if is_tuple else out
