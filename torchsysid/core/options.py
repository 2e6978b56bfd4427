"""The check of options that count something."""

from __future__ import annotations

import operator
from contextlib import suppress
from numbers import Real
from typing import Any


def count(name: str, value: Any, least: int = 1) -> int:
    """A whole number: an integer of Python, NumPy or torch, or a float such as ``1e4``."""
    with suppress(TypeError):
        number = operator.index(int(float(value)) if isinstance(value, Real) and value % 1 == 0 else value)
        if number >= least:
            return number
    raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}")


def optional_count(name: str, value: Any, least: int = 1) -> int | None:
    """The same, or ``None``."""
    return None if value is None else count(name, value, least)
