"""Check quickly that a function still does what it did when it was recorded.

The function runs again, but no torch operation does: each call is compared with the log of the recorded
run and answered from it. Tensors from outside the run are compared by their contents.
"""

from __future__ import annotations

from collections.abc import Iterable
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_UNCHANGING = (int, float, str, type(None), type(...), range, type, np.generic, FunctionType)
_UNCHANGING += (torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Generator)  # type: ignore[assignment]


class Changed(BaseException):
    """The run has left its log. It is no ``Exception``, so that the user's handlers let it pass."""


class Log:
    """The torch calls of one run. With ``capture``, outside tensors that need gradients count as inputs."""

    def __init__(self, inputs: Iterable[Tensor], capture: bool) -> None:
        self.known = {id(tensor): tensor for tensor in inputs}
        self.capture = capture
        self.calls: list[tuple[Any, Any, Any]] = []
        self.ending: Any = None
        self.outside: list[tuple[Tensor, Any]] | None = []

    def describe(self, value: Any, captured: list[Tensor]) -> Any:
        """Something that is equal in two runs only if ``value`` means the same in both."""
        if id(value) in self.known:
            return (Tensor, id(value))
        if isinstance(value, (tuple, list)):
            return [self.describe(item, captured) for item in value]
        if isinstance(value, Tensor):
            if self.capture and value.requires_grad:
                return (Tensor, position_in(captured, value), value.shape, value.dtype)
            contents = _contents(value)
            if self.outside is not None:
                self.outside.append((value, contents))
            return contents
        if isinstance(value, slice):
            return (slice, self.describe((value.start, value.stop, value.step), captured))
        if isinstance(value, dict):
            return self.describe(list(value.items()), captured)
        if isinstance(value, np.ndarray) and value.dtype != object:
            return (value.dtype, value.shape, value.tobytes())
        return value if isinstance(value, _UNCHANGING) else object()  # the rest may have changed in place

    def append(self, func: Any, description: Any, args: Any, result: Any) -> None:
        """Note one call. A result that is one of its arguments stays what that argument was."""
        self.calls.append((func, description, result))
        for item in result if isinstance(result, tuple | list) else (result,):
            if isinstance(item, Tensor) and not any(item is arg for arg in args):
                self.known[id(item)] = item

    def close(self) -> bool:
        """Finish the log, and say whether it can be replayed: a replay would skip writes to the outside."""
        outside, self.outside = self.outside or [], None
        shares_memory = any(isinstance(result, np.ndarray) for _, _, result in self.calls)
        return not shares_memory and all(_contents(tensor) == contents for tensor, contents in outside)


class Replay(TorchFunctionMode):
    """Answers calls from a log, and raises ``Changed`` at the first one that differs."""

    def __init__(self, log: Log, captured: list[Tensor]) -> None:
        super().__init__()
        self.log, self.captured = log, captured
        self.calls = iter(log.calls)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        logged, description, result = next(self.calls, (None, None, None))
        if logged != func or description != self.log.describe(
            (args, kwargs) if kwargs else args, self.captured
        ):
            raise Changed
        return result

    def finish(self, ending: Any) -> None:
        """Check that the run ended where, and with what, the recorded one did."""
        if next(self.calls, None) or self.log.describe(ending, self.captured) != self.log.ending:
            raise Changed


def position_in(tensors: list[Tensor], tensor: Tensor) -> int:
    """Where ``tensor`` is in the list, to which it is appended if it is new."""
    for position, other in enumerate(tensors):
        if other is tensor:
            return position
    tensors.append(tensor)
    return len(tensors) - 1


def _contents(tensor: Tensor) -> tuple[Any, ...]:
    try:
        return (tensor.dtype, tensor.shape, tensor.numpy(force=True).tobytes())
    except TypeError:  # a dtype or layout that NumPy lacks: equal to nothing
        return (object(),)
