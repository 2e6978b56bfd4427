"""Import a heavy library on first use."""

from __future__ import annotations

import importlib
import warnings
from functools import cache
from typing import Any


@cache
def library(name: str) -> Any:
    """The module of that name. The warning filters that it installs as it loads are not the user's, and go."""
    with warnings.catch_warnings():
        return importlib.import_module(name)
