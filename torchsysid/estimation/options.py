"""Checks of the options that several functions share."""

from __future__ import annotations

import numbers
import secrets
from typing import Any


def chosen_seed(seed: Any) -> int:
    """The user's seed within the range of every generator, or a fresh one."""
    if seed is not None and not isinstance(seed, numbers.Integral):
        raise TypeError(f"seed must be an integer or None, not {seed!r}")
    return secrets.randbits(62) if seed is None else int(seed) % 2**63


def count(name: str, value: Any, least: int = 1) -> int:
    """A whole number, which may be written as ``1e4``."""
    if not (isinstance(value, numbers.Real) and not value < least and value % 1 == 0):
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}")
    return int(float(value))
