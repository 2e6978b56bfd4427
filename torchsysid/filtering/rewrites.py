"""Operations that distributions and discrete states lean on, in a form that ``vmap`` and the compiler take.

Where torch would raise for one particle, they fail a check (see ``core.calling``).
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

#: Entries of a tensor that can be indexed at a computed position, which becomes a choice by masks.
LARGEST_TABLE = 1024


def _cholesky(input: Tensor, upper: bool = False) -> Tensor:
    factor, failed = torch.linalg.cholesky_ex(input, upper=upper)
    torch._is_all_true(failed == 0)
    return factor


def _isclose(
    input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Tensor:
    tolerance = (atol + rtol * other.abs()).clamp(max=torch.finfo(torch.float64).max)
    close = (input == other) | ((input - other).abs() <= tolerance)
    return close | (input.isnan() & other.isnan()) if equal_nan else close


def _is_at(positions: Tensor, count: int) -> Tensor:
    torch._is_all_true((positions >= 0) & (positions < count))
    return positions[..., None] == torch.arange(count)


def _look_up(table: Tensor, index: Any) -> Tensor:
    first, *rest = index if isinstance(index, tuple) and index else (index,)
    computed = isinstance(first, Tensor) and not first.ndim and first.dtype == torch.int64
    if not computed or table.numel() > LARGEST_TABLE:
        return table[index]
    chosen = _is_at(torch.where(first < 0, first + len(table), first), len(table))
    row = torch.where(chosen, table.movedim(0, -1), 0).sum(-1).to(table.dtype)
    return _look_up(row, tuple(rest)) if rest else row


def _gather(input: Tensor, dim: int, index: Tensor) -> Tensor:
    if not 0 < input.ndim == index.ndim or input.numel() > LARGEST_TABLE:
        return input.gather(dim, index)
    options, positions = input.movedim(dim, -1), index.movedim(dim, -1)
    if options.shape[:-1] != positions.shape[:-1]:
        return input.gather(dim, index)
    chosen = _is_at(positions, options.shape[-1])
    return torch.where(chosen, options[..., None, :], 0).sum(-1).movedim(-1, dim).to(input.dtype)


def _one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    return functional.one_hot(tensor) if num_classes < 0 else _is_at(tensor, num_classes).long()


def _new(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    # Several distributions fill such a buffer with noise, so it must be batched although x is not.
    sized = len(args) == 1 and isinstance(args[0], torch.Size)
    return torch.empty(args[0], dtype=x.dtype) if sized else x.new(*args, **kwargs)


REWRITES: dict[Any, Callable[..., Tensor]] = {
    torch.linalg.cholesky: _cholesky,
    torch.isclose: _isclose,
    Tensor.clamp_: lambda x, *args, **kwargs: x.copy_(x.clamp(*args, **kwargs)),
    Tensor.new: _new,
    Tensor.__getitem__: _look_up,
    **dict.fromkeys((torch.gather, Tensor.gather), _gather),
    functional.one_hot: _one_hot,
}
