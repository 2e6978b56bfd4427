"""Run code that the user passed through ``torch.compile`` as it is written.

Otherwise Dynamo would compile our modes into it, with one call's parameter values.
"""

from __future__ import annotations

import sys
import threading
from contextlib import ExitStack

import torch


class _AsWritten:
    """Dynamo's stance belongs to the whole process, so the last thread to leave puts it back."""

    def __init__(self) -> None:
        self._lock, self._inside, self._undo = threading.Lock(), 0, ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._inside and "torch._dynamo" in sys.modules and not torch.compiler.is_compiling():
                self._undo.enter_context(torch.compiler.set_stance("force_eager"))
            self._inside += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._inside -= 1
            if not self._inside:
                self._undo.close()


as_written = _AsWritten()
