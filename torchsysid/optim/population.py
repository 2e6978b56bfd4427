"""A closure that scores a whole population of any module in one call."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from torchsysid.core.box import assign, flatten


def vmap_closure(module: nn.Module, loss: Callable[[], Tensor], *, chunk_size: int | None = None) -> _Closure:
    """A closure for any ``torch.optim`` optimizer, which ours use to score all candidates under ``vmap``.

    Called plainly, it zeroes the module's gradients, calls ``backward()`` and returns the loss. Where
    ``vmap`` cannot run the loss, the candidates are scored one by one, with a warning.

    Args:
        module: the model.
        loss: computes the scalar loss from the module, as in ``lambda: mse_loss(module(x), y)``.
        chunk_size: how many candidates to score at a time, to limit memory. By default all.
    """
    if not (isinstance(module, nn.Module) and callable(loss)):
        raise TypeError(
            "expected a module and a function, as in vmap_closure(net, lambda: mse_loss(net(x), y))"
        )
    return _Closure(module, loss, chunk_size)


class _Closure:
    def __init__(self, module: nn.Module, loss: Callable[[], Tensor], chunk_size: int | None) -> None:
        self.module, self.loss, self.chunk_size = module, loss, chunk_size
        self.vectorises = True

    def __call__(self) -> Tensor:
        self.module.zero_grad()
        loss = self.loss()
        if loss.requires_grad:
            loss.backward()
        return loss.detach()

    def score(self, parameters: Sequence[Tensor], values: Tensor) -> Tensor:
        """``[P, n]`` flattened values of ``parameters`` -> ``[P]`` losses."""
        if not self.vectorises:
            return self._one_by_one(parameters, values)
        try:
            return self._together(parameters, values)
        except RuntimeError as error:
            reason = str(error).partition("\n")[0]
        losses = self._one_by_one(parameters, values)  # a fault of the loss itself is raised from here
        self.vectorises = False
        warnings.warn(
            f"vmap cannot run this loss, so candidates are scored one by one: {reason}", stacklevel=2
        )
        return losses

    def _together(self, parameters: Sequence[Tensor], values: Tensor) -> Tensor:
        if any(isinstance(part, torch.jit.ScriptModule) for part in self.module.modules()):
            raise RuntimeError("the parameters of a TorchScript module cannot be replaced")

        def one(*candidate: Tensor) -> Tensor:
            with _Substitute(dict(zip(map(id, parameters), candidate, strict=True))):
                return self.loss().reshape(())

        parts = values.split([p.numel() for p in parameters], dim=1)
        candidates = [
            part.reshape(len(values), *p.shape).to(p) for p, part in zip(parameters, parts, strict=True)
        ]
        return torch.vmap(one, randomness="same", chunk_size=self.chunk_size)(*candidates)

    def _one_by_one(self, parameters: Sequence[Tensor], values: Tensor) -> Tensor:
        original, losses = flatten(parameters), []
        try:
            for row in values:
                assign(parameters, row)
                with torch.enable_grad():  # the loss may differentiate the module
                    losses.append(self.loss().detach().reshape(()).clone())
        finally:
            assign(parameters, original)
        return torch.stack(losses)


class _Substitute(TorchFunctionMode):
    """Replaces tensors by identity. ``functional_call`` would miss one that the loss holds directly."""

    def __init__(self, replacements: dict[int, Tensor]) -> None:
        super().__init__()
        self.replacements = replacements

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*self._swap(args), **{name: self._swap(value) for name, value in (kwargs or {}).items()})

    def _swap(self, item: Any) -> Any:
        if type(item) in (list, tuple):
            return type(item)(map(self._swap, item))
        return self.replacements.get(id(item), item)
