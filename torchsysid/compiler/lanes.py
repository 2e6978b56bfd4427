"""The words that kernels are written in, and their meaning on NumPy arrays.

A kernel is ordinary Python on *lanes*: values that hold one float for each of several independent jobs.
They support arithmetic, comparisons, ``abs``, and ``&`` and ``|`` on the masks that comparisons give. The
functions here do the rest. Each target puts its own in their place: a SIMD vector on the CPU (``simd``), one
float a thread on CUDA, and a NumPy array when the kernel runs uncompiled.

Positions and counts that differ between lanes are floats too. Arrays other than the workspace are flat.
"""

from __future__ import annotations

import types
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np

Lanes = Any
Mask = Any
Workspace = Any  # indexed by an integer, it holds lanes
Array = Any  # indexed by an integer, it holds floats
Function = TypeVar("Function", bound=Callable[..., Any])


class Values(np.ndarray):
    """Lanes on NumPy. As with numbers, ``a += b`` makes a new value and leaves the old one alone."""

    __iadd__, __isub__, __imul__ = np.ndarray.__add__, np.ndarray.__sub__, np.ndarray.__mul__  # type: ignore[assignment]
    __itruediv__, __iand__, __ior__ = np.ndarray.__truediv__, np.ndarray.__and__, np.ndarray.__or__  # type: ignore[assignment]


def where(mask: Mask, yes: Lanes, no: Lanes) -> Lanes:
    """``yes`` in the lanes of the mask and ``no`` in the others. Either may be a plain number."""
    return np.asarray(np.where(mask, yes, no)).view(Values)


def any_of(mask: Mask) -> bool:
    return bool(np.any(mask))


def negate(mask: Mask) -> Mask:
    return np.logical_not(mask)


def spread(number: float, like: Lanes) -> Lanes:
    """The number in every lane."""
    return np.full(np.shape(like), float(number)).view(Values)


def larger(a: Lanes, b: Lanes) -> Lanes:
    """``a`` if ``a > b`` and else ``b``, so a NaN in ``b`` is kept and one in ``a`` is dropped."""
    return where(a > b, a, b)


def smaller(a: Lanes, b: Lanes) -> Lanes:
    """``a`` if ``a < b`` and else ``b``."""
    return where(a < b, a, b)


def rough_power(x: Lanes, exponent: float) -> Lanes:
    """``x ** exponent`` within about 6%, for positive finite ``x``."""
    return x**exponent


def gather(array: Array, position: Lanes) -> Lanes:
    """Each lane's own entry. Every position must lie inside the array."""
    return array[position.astype(np.int64)].view(Values)


def scatter(array: Array, position: Lanes, value: Lanes, mask: Mask) -> None:
    """Write the lanes of the mask to their own entries."""
    array[position[mask].astype(np.int64)] = np.broadcast_to(value, mask.shape)[mask]


def fetch(w: Workspace, at: int, count: int, array: Array, position: Lanes, mask: Mask) -> None:
    """In the lanes of the mask, copy ``count`` entries from each one's own position to ``w[at:]``."""
    for i in range(count):
        w[at + i] = where(mask, gather(array, where(mask, position + i, 0)), w[at + i])


def call(routines: Any, number: int, w: Workspace, c: Array, at: int) -> None:
    """Run one of the routines that were generated for the model."""
    routines[number](w, c, at)


def cancelled(flag: Array) -> bool:
    """Whether another thread has asked the kernel to stop."""
    return bool(flag[0])


def retarget(function: Function, words: Mapping[str, Any], compile_one: Callable[[Any], Any]) -> Any:
    """A copy of a kernel in which the global names of ``words`` mean those objects.

    The kernel and each plain function of this package that it calls pass through ``compile_one``.
    """
    done: dict[Any, Any] = {}

    def visit(source: Any) -> Any:
        if source not in done:
            scope = dict(source.__globals__)
            for name in source.__code__.co_names:
                value = scope.get(name)
                if name in words:
                    scope[name] = words[name]
                elif isinstance(value, types.FunctionType) and _is_kernel(value.__module__):
                    scope[name] = visit(value)
            copy = types.FunctionType(
                source.__code__, scope, source.__name__, source.__defaults__, source.__closure__
            )
            done[source] = compile_one(copy)
        return done[source]

    return visit(function)


def _is_kernel(module: str) -> bool:
    return module.startswith("torchsysid") and module != __name__
