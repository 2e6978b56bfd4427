"""The free entries of an optimizer's parameter groups, as one vector in one box."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchsysid.core.box import Box, limits
from torchsysid.core.parameter import Parameter, check_inside, parse_bounds, searched_in_log

Group = dict[str, Any]


def admit(group: Group) -> None:
    """Check a new group's bounds against its values, and make them loadable with ``weights_only``."""
    if group.get("bounds") is not None:
        group["bounds"] = tuple(end.tolist() for end in parse_bounds(group["bounds"]))
    for index, tensor in enumerate(group["params"]):
        if not tensor.requires_grad:
            continue
        name = group["param_names"][index] if "param_names" in group else f"parameter {index} of its group"
        if not tensor.is_floating_point():
            raise TypeError(f"{name} is {tensor.dtype}, but only real floating-point values can be searched")
        lower, upper, _ = limits_in(group, tensor)
        values = tensor.detach().reshape(-1).cpu()
        check_inside(values, lower.to(values.dtype), upper.to(values.dtype), name)


def limits_in(group: Group, tensor: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The flat bounds and log-scale mask of ``tensor``. Its own bounds and its group's both hold."""
    lower, upper, log = limits(tensor)
    if group.get("bounds") is None and group.get("scale") is None:
        return lower, upper, log
    if group.get("bounds") is not None:
        try:
            low, high, _ = limits(tensor, group["bounds"])
        except RuntimeError:
            raise ValueError(
                f"bounds {group['bounds']!r} do not broadcast over a parameter of shape "
                f"{list(tensor.shape)}. Give it a group of its own, or make it a sysid.Parameter"
            ) from None
        lower, upper = lower.maximum(low), upper.minimum(high)
        if not (lower < upper).all():
            raise ValueError(f"the group's bounds {group['bounds']!r} lie outside a Parameter's own bounds")
    return lower, upper, searched_in_log(lower, upper, group.get("scale") or getattr(tensor, "scale", None))


def box_of(group: Group, tensor: Tensor) -> Box:
    """The box of one tensor, on the CPU. Its values stay inside when rounded to the tensor's dtype."""
    lower, upper, log = limits_in(group, tensor)
    values = tensor.detach().reshape(-1).cpu().double().clamp(lower, upper)
    box = Box.around(values, _inward(lower, upper, tensor.dtype), _inward(upper, lower, tensor.dtype), log)
    if isinstance(tensor, Parameter):
        return box
    # A network's weight that was drawn close to zero does not live on a small scale.
    narrow = ~(lower.isfinite() & upper.isfinite()) & ~log & (box.width < 2)
    return dataclasses.replace(
        box, origin=torch.where(narrow, values - 1, box.origin), width=torch.where(narrow, 2.0, box.width)
    )


def layout(groups: Sequence[Group]) -> list[Any]:
    """Something cheap that compares unequal whenever the boxes of ``groups`` must be made again."""
    return [
        (
            id(group.get("bounds")),
            group.get("scale"),
            [(id(p), p.requires_grad, p.dtype, id(getattr(p, "bounds", None))) for p in group["params"]],
        )
        for group in groups
    ]


class Space:
    """The tensors of ``groups`` that require gradients, flattened to float64 on the CPU."""

    def __init__(self, groups: Sequence[Group]) -> None:
        members = [(group, p) for group in groups for p in group["params"] if p.requires_grad]
        if not members:
            raise ValueError("the optimizer has no free parameter. Call requires_grad_(True) on at least one")
        self.layout = layout(groups)
        # While these live, no other bounds can take their place in memory and so fool `layout`.
        self._bounds = [(group.get("bounds"), getattr(p, "bounds", None)) for group, p in members]
        self.tensors = [tensor for _, tensor in members]
        self.free = [p.requires_grad for group in groups for p in group["params"]]
        sizes = [sum(p.numel() for p in group["params"] if p.requires_grad) for group in groups]
        self.owner = torch.repeat_interleave(torch.tensor(sizes, device="cpu"))
        self.first = self.read()
        fields = zip(*(vars(box_of(*member)).values() for member in members), strict=True)
        self._use(Box(*(torch.cat(parts) for parts in fields)))

    def read(self) -> Tensor:
        """The ``[n]`` physical values that the model holds."""
        return torch.cat([tensor.detach().reshape(-1).to("cpu", torch.float64) for tensor in self.tensors])

    def saved(self) -> dict[str, Any]:
        """What ``resume`` needs."""
        return {"free": self.free, **vars(self.box)}

    def resume(self, saved: dict[str, Any]) -> bool:
        """Take over the units of a saved space, if it has the same entries and bounds."""
        if saved["origin"] is self.box.origin:  # it was saved from this very space
            return True
        box = Box(*(saved[field] for field in vars(self.box)))
        same = saved["free"] == self.free and all(
            torch.equal(getattr(box, field), getattr(self.box, field)) for field in ("lower", "upper", "log")
        )
        if same:
            self._use(box)
        return same

    def _use(self, box: Box) -> None:
        self.box = box
        self.lower, self.upper = box.to_unit(box.lower), box.to_unit(box.upper)


def _inward(end: Tensor, other: Tensor, dtype: torch.dtype) -> Tensor:
    """The nearest number of ``dtype`` on the side of ``end`` where ``other`` lies."""
    if dtype == end.dtype:
        return end
    rounded = end.to(dtype)
    outside = torch.where(end < other, rounded.double() < end, rounded.double() > end)
    return torch.where(outside, rounded.nextafter(other.to(dtype)), rounded).double()
