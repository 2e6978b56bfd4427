"""The unit box in which every search takes its steps."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchsysid.core.parameter import Parameter, parse_bounds, searched_in_log

#: Bounds wider than this usually stand for none, and say nothing of an entry's size.
VAST = 1e15


def flatten(tensors: Sequence[Tensor]) -> Tensor:
    """The entries of all ``tensors`` as one detached float64 vector."""
    return torch.cat([tensor.detach().reshape(-1).double() for tensor in tensors])


def assign(tensors: Sequence[Tensor], values: Tensor) -> None:
    """Write a vector made by ``flatten`` back into ``tensors``. Rounding takes no entry out of its bounds."""
    with torch.no_grad():
        for tensor, part in zip(tensors, values.split([t.numel() for t in tensors]), strict=True):
            exact = part.reshape(tensor.shape)
            tensor.copy_(exact)
            if isinstance(tensor, Parameter) and tensor.dtype != exact.dtype:
                lower, upper, exact = (x.to(tensor.device) for x in (*tensor.bounds, exact))
                left = ((tensor < lower) | (tensor > upper)) & (exact >= lower) & (exact <= upper)
                inward = torch.where(tensor < lower, torch.inf, -torch.inf).to(tensor.dtype)
                tensor.copy_(torch.where(left, tensor.nextafter(inward), tensor))


def limits(
    tensor: Tensor, bounds: tuple[Any, Any] | None = None, scale: str | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """The flat lower bounds, upper bounds and log-scale mask of a tensor, on the CPU.

    ``bounds`` and ``scale`` take the place of those that a ``Parameter`` carries.
    """
    if isinstance(tensor, Parameter) and bounds is None:
        (lower, upper), scale = tensor.bounds, scale or tensor.scale
    else:
        lower, upper = parse_bounds(bounds)
    lower, upper = (end.expand(tensor.shape).reshape(-1) for end in (lower, upper))
    return lower, upper, searched_in_log(lower, upper, scale)


@dataclass(frozen=True)
class Box:
    """Maps ``[..., n]`` physical values to unit coordinates and back. Every field has shape ``[n]``.

    An entry with two finite bounds fills [0, 1] on its search scale. An entry with an open end has no
    natural unit, so its first value is put at 0.5, and [0, 1] reaches that value's size (1 if it is
    zero, a decade on the log scale) to each side. Its coordinate may leave [0, 1].
    """

    lower: Tensor
    upper: Tensor
    log: Tensor
    origin: Tensor
    width: Tensor

    @classmethod
    def around(cls, values: Tensor, lower: Tensor, upper: Tensor, log: Tensor) -> Box:
        """The box with these limits. ``values`` sets the device, and the unit of open entries."""
        lower, upper, log = (part.to(values.device) for part in (lower, upper, log))
        low, high, centre = (torch.where(log, part.log(), part) for part in (lower, upper, values))
        closed = lower.isfinite() & upper.isfinite()
        reach = torch.where(log, 2.302585092994046, torch.where(values == 0, 1.0, values.abs()))
        origin = torch.where(closed, low, centre - reach)
        return cls(lower, upper, log, origin, torch.where(closed, high - low, 2 * reach))

    @classmethod
    def of(cls, tensors: Sequence[Tensor]) -> Box:
        """The box of the flattened ``tensors``, from the bounds that they carry."""
        lower, upper, log = (torch.cat(parts) for parts in zip(*map(limits, tensors), strict=True))
        return cls.around(flatten(tensors), lower, upper, log)

    def __getitem__(self, index: Any) -> Box:
        return Box(*(part[index] for part in (self.lower, self.upper, self.log, self.origin, self.width)))

    def to_unit(self, values: Tensor) -> Tensor:
        """Unit coordinates. Those of ``lower`` and ``upper`` are the limits of a search."""
        return (torch.where(self.log, values.log(), values) - self.origin) / self.width

    def from_unit(self, unit: Tensor) -> Tensor:
        """Physical values, never outside the bounds."""
        scaled = self.origin + unit * self.width
        return torch.where(self.log, scaled.exp(), scaled).clamp(self.lower, self.upper)

    def slope(self, values: Tensor) -> Tensor:
        """The derivative of the physical values with respect to their unit coordinates."""
        return torch.where(self.log, values, 1.0) * self.width
