"""Run a function written for one state vector on a batch."""

from __future__ import annotations

from collections.abc import Callable, Collection

import torch
from torch import Tensor

from torchsysid.core.calling import REJECTIONS


class Batched:
    """Maps ``function`` over the leading axis of its arguments. It returns a tuple of tensors.

    ``vmap`` is tried first. It refuses Python branches, ``.item()`` and some samplers, and from then on a
    loop takes its place. An argument at one of the ``common`` positions, such as the time, is passed as it is
    whenever all members agree on it, so that the function may branch on it under ``vmap`` too.

    Attributes:
        looping: whether the last batch needed the loop.
    """

    def __init__(self, function: Callable[..., tuple[Tensor, ...]], common: Collection[int] = ()) -> None:
        self.function, self.common = function, common
        self.looping = False
        self._refused: set[tuple[int | None, ...]] = set()

    def __call__(self, *args: Tensor) -> tuple[Tensor, ...]:
        if len(args[0]) > 1:
            axes = tuple(None if k in self.common and _agreed(arg) else 0 for k, arg in enumerate(args))
            if axes not in self._refused:
                try:
                    batch = (arg[0] if axis is None else arg for arg, axis in zip(args, axes, strict=True))
                    self.looping = False
                    return torch.vmap(self.function, axes, randomness="different")(*batch)
                except (RuntimeError, TypeError, *REJECTIONS):
                    self._refused.add(axes)  # a fault of the model's own is raised again by the loop
            self.looping = True
        else:
            return tuple(part[None] for part in self.function(*(arg[0] for arg in args)))
        results = [self.function(*member) for member in zip(*args, strict=True)]
        return tuple(torch.stack(parts) for parts in zip(*results, strict=True))


def _agreed(batch: Tensor) -> bool:
    return not batch.requires_grad and bool((batch == batch[:1]).all())
