"""Gradients that torch must differentiate or batch come from torchdiffeq, as the kernel's are opaque."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchsysid.core.calling import Calling, stack_nested
from torchsysid.core.importing import library
from torchsysid.ode.dropin.request import Request
from torchsysid.ode.dropin.sites import Traced, traced


class InTorch(NamedTuple):
    """Solves a call again with torchdiffeq, in float64, and pulls a gradient back through that."""

    func: Any
    request: Request
    is_tuple: bool
    before: Traced
    options: Any

    def __call__(self, inputs: Sequence[Tensor], grad: Tensor) -> list[Tensor | None]:
        """``inputs`` are the times, the flat or only state, and the captured tensors."""
        torchdiffeq = library("torchdiffeq")
        self._check()
        further = torch.is_grad_enabled()
        with torch.enable_grad():
            # Stand-ins keep the inputs apart, even where one was computed from another.
            t, y0, *captured = copies = [tensor.to(torch.float64, copy=True) for tensor in inputs]
            values = dict(zip(map(id, self.before.captured), captured, strict=True))

            def rate(now: Tensor, y: Tensor) -> Tensor:
                with Calling(values) as calling:
                    result = self.func(now, split(y, self.request.parts) if self.is_tuple else y)
                if not self.is_tuple:
                    return stack_nested(calling.resolve(result))
                return torch.cat([stack_nested(calling.resolve(part)).reshape(-1) for part in result])

            rtol, atol, *_ = self.request.settings
            out = torchdiffeq.odeint(rate, y0, t, rtol=rtol, atol=atol, method="dopri5", options=self.options)
            wanted = [copy for copy in copies if copy.requires_grad]
            if not out.requires_grad:
                return [None] * len(copies)
            found = iter(
                torch.autograd.grad(out, wanted, grad.double(), create_graph=further, allow_unused=True)
            )
        return [next(found) if copy.requires_grad else None for copy in copies]

    def _check(self) -> None:
        if not self.before.field.smooth:
            raise RuntimeError(
                "odeint has only plain first derivatives for a function that jumps, so create_graph=True and "
                "batched gradients are not possible. Smooth the switch, for instance with torch.sigmoid"
            )
        then, now = self.before, traced(self.func, self.request, self.is_tuple)
        same_tensors = list(map(id, then.captured)) == list(map(id, now.captured))
        if not (same_tensors and np.array_equal(then.constants, now.constants, equal_nan=True)) or (
            then.field.rates != now.field.rates
        ):
            raise RuntimeError(
                "create_graph=True makes odeint call its function again, but the function has changed since "
                "the solve. Take the gradient before changing it, and put any functional_call inside it"
            )


def split(flat: Tensor, parts: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """The last axis of ``flat``, cut into the shapes of ``parts``."""
    pieces = flat.split([part.numel() for part in parts], dim=-1)
    return tuple(
        piece.reshape((*flat.shape[:-1], *part.shape)) for piece, part in zip(pieces, parts, strict=True)
    )
