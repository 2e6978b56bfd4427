"""The entries of a tape. They are hashable, and hold no value that may change between two calls."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch


class View(NamedTuple):
    """A traced tensor: a window on storage number ``storage``, which has ``length`` entries."""

    storage: int
    length: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    dtype: torch.dtype


class Lifted(NamedTuple):
    """Consecutive entries of the run's list of constants."""

    start: int
    shape: tuple[int, ...]


class Literal(NamedTuple):
    """A number that is written into the code."""

    value: float


class Indices(NamedTuple):
    """A constant tensor of positions."""

    values: tuple[int, ...]
    shape: tuple[int, ...]
    dtype: torch.dtype


class Entry(NamedTuple):
    """An ATen operator, ``"input"`` or the name of a mark, with its operands in schema order."""

    operator: Any
    operands: tuple[Any, ...]
    results: tuple[View, ...]
