"""While a model is called, undo two settings of the process that would make its values wrong.

Code that went through ``torch.compile`` runs as written, or Dynamo would compile one call's parameter values
into it. And distributions check their arguments, which ``torch.compile`` and ``python -O`` turn off: without
the checks, an invalid candidate can have the best likelihood.
"""

from __future__ import annotations

import sys
import threading
from contextlib import ExitStack

import torch
from torch.distributions import Distribution


class _AsWritten:
    """The last thread to leave puts the settings back."""

    def __init__(self) -> None:
        self._lock, self._inside, self._undo = threading.Lock(), 0, ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._inside and "torch._dynamo" in sys.modules and not torch.compiler.is_compiling():
                self._undo.enter_context(torch.compiler.set_stance("force_eager"))
            if not Distribution._validate_args:
                Distribution.set_default_validate_args(True)
                self._undo.callback(Distribution.set_default_validate_args, False)
            self._inside += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._inside -= 1
            if not self._inside:
                self._undo.close()


as_written = _AsWritten()
