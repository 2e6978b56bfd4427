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
