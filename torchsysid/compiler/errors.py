"""How the compiler steps aside."""

from __future__ import annotations

import os
import sys
import warnings
from pathlib import Path
from types import FrameType

import torch

_LIBRARIES = tuple(f"{folder}{os.sep}" for folder in (Path(__file__).parents[1], Path(torch.__file__).parent))


class NotCompiledWarning(UserWarning):
    """A model runs on the torch engine, because the compiler cannot take one of its operations."""


class Unsupported(BaseException):
    """The compiler cannot take an operation.

    It passes through the user's code, so it is no ``Exception``: a handler there must not swallow it.
    """

    def __init__(self, operation: str) -> None:
        frame, _ = _user_frame()
        where = f" at {frame.f_code.co_filename}, line {frame.f_lineno}" if frame else ""
        super().__init__(f"cannot compile {operation}{where}")


class TooLarge(Unsupported):
    """The model has so much arithmetic that torch's own kernels do as well."""


class KeptTensor(RuntimeError):
    """A model reads what it computed while it was traced. Those are example values, with no gradient."""


def step_aside(reason: object, engine: str = "the torch engine") -> None:
    """Warn, at the user's line, that the torch engine takes over."""
    message = f"{reason}. The model runs on {engine}, which is slower"
    warnings.warn(message, NotCompiledWarning, stacklevel=_user_frame()[1])


def _user_frame() -> tuple[FrameType | None, int]:
    frame: FrameType | None = sys._getframe(1)
    depth = 1
    while frame and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame, depth = frame.f_back, depth + 1
    return frame, depth
