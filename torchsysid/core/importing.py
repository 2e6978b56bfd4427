"""Import a heavy library on first use, or not at all."""

from __future__ import annotations

import importlib
import warnings
from functools import cache
from typing import Any

from torch.utils._python_dispatch import TorchDispatchMode


@cache
def library(name: str) -> Any:
    """The module of that name. The warning filters that it installs as it loads are not the user's, and go."""
    with warnings.catch_warnings():
        return importlib.import_module(name)


class DispatchMode(TorchDispatchMode):
    """A dispatch mode that does not import Dynamo, which takes a second."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False
