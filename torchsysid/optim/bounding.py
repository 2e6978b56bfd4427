"""Bounds and search scales for the gradient optimizers of ``torch.optim``."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.optim import LBFGS, Optimizer

from torchsysid.core.box import Box
from torchsysid.core.parameter import Parameter
from torchsysid.optim.base import BoxOptimizer
from torchsysid.optim.objective import Closure
from torchsysid.optim.space import admit, box_of, layout

AnyOptimizer = TypeVar("AnyOptimizer", bound=Optimizer)


def bounded(optimizer: AnyOptimizer) -> AnyOptimizer:
    """Make ``optimizer`` step in the unit box and stay inside it, and return it.

    Its ``lr`` becomes a step in the box, on each entry's search scale. The bounds are those of each
    ``sysid.Parameter``, and a group's ``"bounds"`` and ``"scale"``. A plain tensor with no bounds is
    stepped as before. Closures, hooks and all code between steps see physical values and gradients.
    """
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"expected an optimizer, as in bounded(Adam(model.parameters())), not {optimizer!r}")
    if isinstance(optimizer, BoxOptimizer | _Bounded):
        return optimizer
    _boxes(optimizer)
    # A subclass, unlike hooks, survives deepcopy and pickle, and can restore the values after an exception.
    base: Any = type(optimizer)
    optimizer.__class__ = _bounded_class(base)
    if "step" in vars(optimizer):  # a scheduler has wrapped the old step, to see whether it is called
        vars(optimizer)["step"] = functools.wraps(optimizer.step)(
            functools.partial(type(optimizer).step, optimizer)
        )
    return optimizer


class _Bounded:
    """Mixed into the class of a bounded optimizer."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _blank, (type(self).__bases__[1],), self.__getstate__()


def _blank(base: Any) -> Optimizer:
    return object.__new__(_bounded_class(base))


@functools.cache
def _bounded_class(base: Any) -> Any:
    # torch wraps a class's step so that it runs the hooks. They belong outside the change of units.
    plain_step = base.step.__wrapped__ if hasattr(base.step, "hooked") else base.step

    def step(self: Optimizer, closure: Closure | None = None) -> Any:
        self._opt_called = True  # type: ignore[attr-defined]
        return _step_in_box(self, functools.partial(plain_step, self), closure)

    hooked: Any = Optimizer.profile_hook_step(step)
    hooked.hooked = True
    return type(base.__name__, (_Bounded, base), {"step": hooked})


def _step_in_box(optimizer: Optimizer, step: Callable[..., Any], closure: Closure | None) -> Any:
    # A line search needs a gradient that promises no descent through a bound.
    views = [_View(tensor, box, isinstance(optimizer, LBFGS)) for tensor, box in _boxes(optimizer)]

    def in_physical_units() -> Any:
        for view in views:
            view.leave()
        loss = closure()  # type: ignore[misc]
        for view in views:
            view.enter()
        return loss

    try:
        for view in views:
            view.enter()
        return step() if closure is None else step(in_physical_units)
    finally:
        for view in views:
            view.leave()


class _View:
    """For the length of one step, switches a tensor and its gradient between physical and box units."""

    def __init__(self, tensor: Tensor, box: Box, project: bool) -> None:
        self.tensor, self.box, self.project = tensor, box, project
        self.start = self.values = tensor.detach().to(torch.float64, copy=True)
        self.unit = box.to_unit(self.start)
        self.first = self.position = self.unit.to(tensor.dtype)
        self.gradient: Tensor | None = None
        self.inside = False

    def enter(self) -> None:
        self.gradient, self.inside = self.tensor.grad, True
        self.tensor.detach().copy_(self.position)
        if self.gradient is not None:
            gradient = self.gradient * self.box.slope(self.values)
            if self.project:
                can_fall, can_rise = self.values > self.box.lower, self.values < self.box.upper
                gradient *= torch.where(gradient > 0, can_fall, can_rise)
            self.tensor.grad = gradient.to(self.tensor.dtype)

    def leave(self) -> None:
        if not self.inside:
            return
        self.position = self.tensor.detach().clone()
        move = (self.position - self.first).double()
        # No move must mean no change, not even by rounding. A NaN must not wipe out the value.
        values = torch.where(move.abs() > 0, self.box.from_unit(self.unit + move), self.start)
        self.values = values.clamp(self.box.lower, self.box.upper)
        self.tensor.detach().copy_(self.values)
        self.tensor.grad, self.inside = self.gradient, False


def _boxes(optimizer: Optimizer) -> list[tuple[Tensor, Box]]:
    """The tensors that have a box, and their boxes in the tensors' own shape and on their device."""
    groups = optimizer.param_groups

    def key() -> list[Any]:
        return [layout(groups), [(id(group), [p.device for p in group["params"]]) for group in groups]]

    cache = vars(optimizer).get("_box_cache")
    if cache is None or cache["key"] != key():
        pairs = [pair for group in groups for pair in _group_boxes(group)]
        # The groups and their bounds are held, so that no others can get the ids that are in the key.
        held = [(group, group.get("bounds")) for group in groups]
        cache = vars(optimizer)["_box_cache"] = {"key": key(), "pairs": pairs, "held": held}
    return cache["pairs"]


def _group_boxes(group: dict[str, Any]) -> list[tuple[Tensor, Box]]:
    admit(group)
    # The unit of an open entry comes from its first value, so it is saved with the group.
    widths = group.setdefault("box_widths", {})
    pairs = []
    for index, tensor in enumerate(group["params"]):
        if tensor.requires_grad and (isinstance(tensor, Parameter) or group.get("bounds") is not None):
            box = box_of(group, tensor)
            closed = (box.upper - box.lower).isfinite()
            width = widths[index] = torch.where(closed, box.width, widths.get(index, box.width).cpu())
            # With no shift, weight decay still pulls toward zero, and float32 keeps its relative precision.
            parts = box.lower, box.upper, box.log, torch.zeros_like(width), width
            pairs.append((tensor, Box(*(part.to(tensor.device).view(tensor.shape) for part in parts))))
    return pairs
