"""Hand a call to torchdiffeq, and keep the function from cutting its own gradient unnoticed."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torchsysid.compiler.errors import Unsupported
from torchsysid.core.calling import ESCAPES, LITERALS, holds_tensor, stack_nested
from torchsysid.core.importing import library
from torchsysid.ode.dropin.request import ADAPTIVE

_INTEGERS = (Tensor.__int__, Tensor.__index__)  # they have no gradient to lose


def hand_over(func: Any, y0: Any, t: Any, **arguments: Any) -> Any:
    """Call torchdiffeq. ``torch.tensor([a * b, c])`` keeps its gradient, and one that is lost raises."""
    torchdiffeq = library("torchdiffeq")
    if not torch.is_grad_enabled() or torch.compiler.is_compiling():
        return torchdiffeq.odeint(func, y0, t, **arguments)
    watched = _Watched(func)
    if arguments["method"] in ADAPTIVE:
        options = arguments["options"] or {}
        norm = options.get("norm", _root_mean_square)
        # The first step's length has a gradient, which reaches the function as part of its time. That is
        # harmless only as long as the function never takes the time as a plain number.
        arguments["options"] = {
            **options,
            "norm": lambda x: _detached(norm(x)) if watched.escapes else norm(x),
        }
    result = torchdiffeq.odeint(watched, y0, t, **arguments)
    return (
        result
        if watched.lost is None
        else _poisoned(result, watched.lost, torch.zeros((), requires_grad=True))
    )


def _root_mean_square(x: Tensor | tuple[Tensor, ...]) -> Any:
    return max(map(_root_mean_square, x)) if isinstance(x, tuple) else x.abs().pow(2).mean().sqrt()


def _detached(value: Any) -> Any:
    return value.detach() if isinstance(value, Tensor) else value


class _Watched(TorchFunctionMode):
    """The function, watched in its first call, and in all others if that one showed a reason.

    A call with no branch on a tensor and no plain number taken from one shows all that the others will do.
    """

    def __init__(self, func: Callable[..., Any]) -> None:
        super().__init__()
        self.func, self.calls = func, 0
        self.suspect = self.escapes = False
        self.lost: str | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self.func, name)  # the callbacks

    def __call__(self, t: Tensor, y: Any) -> Any:
        self.calls += 1
        if self.calls > 1 and not self.suspect:
            return self.func(t, y)
        with self:
            return self.func(t, y)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is Tensor.__bool__:
            self.suspect = self.escapes = True
        elif func in ESCAPES:
            self.suspect = self.escapes = True
            if args[0].requires_grad and torch.is_grad_enabled() and func not in _INTEGERS:
                self.lost = self.lost or str(Unsupported(f".{func.__name__}()")).removeprefix(
                    "cannot compile "
                )
            args = (args[0].detach(), *args[1:])
        elif func in LITERALS or func is Tensor.new_tensor:
            items = args[-1] if args else None
            if isinstance(items, list | tuple) and holds_tensor(items):
                self.suspect = True
                with torch.no_grad():
                    plain = func(*args, **kwargs)
                return stack_nested(items, plain.device).to(plain).reshape(plain.shape)
        return func(*args, **kwargs)


def _poisoned(result: Any, reason: str, anchor: Tensor) -> Any:
    if isinstance(result, tuple):
        return tuple(_poisoned(part, reason, anchor) for part in result)
    return _NoGradient.apply(result, anchor, reason)


class _NoGradient(torch.autograd.Function):
    """Passes right values on, and refuses to give their wrong gradient."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, anchor: Tensor, reason: str) -> Tensor:
        ctx.reason = reason
        return values.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> None:  # type: ignore[override]
        raise RuntimeError(
            "the gradient of odeint would be wrong, because the function turns a tensor that needs one into "
            f"plain numbers: {ctx.reason}. Use torch's functions, such as torch.exp(k) for math.exp(k), or "
            "call .detach() first where no gradient is meant to pass"
        )
