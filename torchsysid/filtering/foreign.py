"""Notice a model's draws from generators that are not torch's.

A trace would freeze such a number, and ``vmap`` would give it to every particle. There are three signs:

- A generator that the model can reach changes its state. This also shows a draw that seldom has an effect.
- The call reads the system's entropy, as a generator does that is made on the spot.
- The call gives another result the second time. This shows noise from any source, such as compiled code.
"""

from __future__ import annotations

import gc
import os
import pickle
import random
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor

#: A call that draws does so every time. Another thread that uses a global generator does not.
ATTEMPTS = 3
#: Packages whose code draws from no generator of its own, unless it is handed one.
_TRUSTED = sys.stdlib_module_names | {
    "torch",
    "torchsysid",
    "numpy",
    "scipy",
    "pandas",
    "numba",
    "matplotlib",
}
#: The methods of a user's classes that this package and torch call by name, besides the special ones.
_CALLED = "initial transition observe proposal lookahead forward sample rsample log_prob".split()


class ForeignGenerators:
    """The global generators of Python and NumPy, and all that the model's attributes and code lead to."""

    def __init__(self, model: object) -> None:
        kinds = np.random.BitGenerator, random.Random
        self._own = [
            value
            for value in _within_reach(model)
            if issubclass(type(value), kinds) and not isinstance(value, random.SystemRandom)
        ]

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


def varies(repeats_itself: Callable[[], bool]) -> bool:
    """Whether a call that has run before reads entropy, or says that it has not done the same again."""
    entropy = []

    def watch(frame: Any, event: str, function: Any) -> None:
        owner = getattr(function, "__self__", None) if event == "c_call" else None
        if function is os.urandom or isinstance(owner, random.Random):
            entropy.append(function)

    if sys.getprofile() is None:  # a profiler could not be put back
        sys.setprofile(watch)
    try:
        same = repeats_itself()
    finally:
        if sys.getprofile() is watch:
            sys.setprofile(None)
    return bool(entropy) or not (same and all(repeats_itself() for _ in range(ATTEMPTS - 1)))


def _within_reach(start: object) -> Iterable[Any]:
    """Every container and instance that ``start`` holds or that its code names, at any depth."""
    found: dict[int, Any] = {}
    namespaces: list[Mapping[str, Any]] = []  # of modules and classes, whose code counts once it is named
    names = set(_CALLED)
    waiting: list[Any] = [start]
    while waiting:
        while waiting:
            value = waiting.pop()
            if id(value) in found:
                continue
            found[id(value)], kind = value, type(value)
            if kind is FunctionType:
                waiting += [value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value)]
                if not _trusted(value.__globals__.get("__name__")):
                    used = set(_names_in(value.__code__))
                    waiting += [*map(value.__globals__.get, used), *map(sys.modules.get, used)]
                    names |= used
            elif issubclass(kind, ModuleType):
                if not _trusted(vars(value).get("__name__")):
                    namespaces.append(vars(value))
            elif issubclass(kind, type):
                if not _trusted(value.__module__):
                    namespaces.append(vars(value))
                    waiting += [*value.__bases__, *(v for k, v in vars(value).items() if k.endswith("__"))]
            elif not issubclass(kind, Tensor):
                waiting += [kind, *filter(gc.is_tracked, gc.get_referents(value))]
        members = (space[name] for space in namespaces for name in names & space.keys())
        waiting = [member for member in members if id(member) not in found]
    return found.values()


def _names_in(code: CodeType) -> Iterator[str]:
    """Its globals, attributes and imports, and its strings, which ``getattr`` may take for names."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
        elif isinstance(constant, str):
            yield constant


def _trusted(module: object) -> bool:
    return isinstance(module, str) and module.partition(".")[0] in _TRUSTED
