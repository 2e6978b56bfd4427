"""Run a function written for one state vector on a batch."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor


class Batched:
    """Maps ``function`` over the leading axis of its arguments. It returns a tuple of tensors.

    ``vmap`` is tried first. It refuses Python branches, ``.item()`` and some samplers, and from then on a
    loop takes its place.
    """

    def __init__(self, function: Callable[..., tuple[Tensor, ...]]) -> None:
        self.function = function
        self.looping = False

    def __call__(self, *args: Tensor) -> tuple[Tensor, ...]:
        if not self.looping and len(args[0]) > 1:
            try:
                return torch.vmap(self.function, randomness="different")(*args)
            except (RuntimeError, TypeError):
                self.looping = True  # a fault of the model's own is raised again by the loop
        results = [self.function(*member) for member in zip(*args, strict=True)]
        return tuple(torch.stack(parts) for parts in zip(*results, strict=True))
