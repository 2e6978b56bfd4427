"""Notice a model's draws from generators that are not torch's.

A trace would freeze such a number, and ``vmap`` would give it to every particle.
"""

from __future__ import annotations

import gc
import inspect
import pickle
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from torch import nn

#: A call that draws does so every time. Another thread that uses a global generator does not.
ATTEMPTS = 3


class ForeignGenerators:
    """The global generators of Python and NumPy, and those that the model holds or its methods name."""

    def __init__(self, model: nn.Module) -> None:
        kinds = np.random.Generator | np.random.RandomState | random.Random
        held = (value for module in model.modules() for value in _within_reach(module))
        self._own = [v for v in held if isinstance(v, kinds) and not isinstance(v, random.SystemRandom)]

    def used_by(self, call: Callable[[], object]) -> bool:
        """Run ``call``, more than once if in doubt, and say whether it draws from one of them."""
        for _ in range(ATTEMPTS):
            before = self._state()
            call()
            if self._state() == before:
                return False
        return True

    def _state(self) -> tuple[Any, ...]:
        return random.getstate(), pickle.dumps([np.random.get_state(legacy=False), self._own])


def _within_reach(module: nn.Module) -> Iterator[Any]:
    for owner in (module, *(kind for kind in type(module).__mro__ if kind is not nn.Module)):
        for value in vars(owner).values():
            yield value
            if inspect.isfunction(value):
                yield from map(value.__globals__.get, value.__code__.co_names)
                yield from gc.get_referents(*value.__closure__ or ())  # unlike reading, it skips empty cells
