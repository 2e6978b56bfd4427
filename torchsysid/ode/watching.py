"""Find a derivative's switches while torch runs it, as ``switches`` does in its graph."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from torchsysid.core.calling import ESCAPES, NARROW, Calling

_KINKS = frozenset("relu abs maximum minimum clamp clamp_min clamp_max".split())
_JUMPS = frozenset(
    "lt le gt ge less greater less_equal greater_equal sign sgn heaviside floor ceil round remainder mod fmod "
    "floordiv".split()
)
_BENDS = frozenset("exp expm1 tanh sigmoid cosh atan arctan erf erfc pow square softplus".split())
_LOOKUPS = frozenset("searchsorted bucketize argmax argmin sort long int".split())
#: A switch that is not linear in time is looked for again after this many of the short probes.
CAUTION = 5e4
#: How many of them a solver stops after a centre, on which the derivative may be 0 / 0.
OFF_CENTRE = 10


class Watching(Calling):
    """A call that notes what may hide a switch, and after ``follow``, where the switches are.

    Attributes:
        edges: the expressions at whose zeros the model switches.
        centres: expressions of the time and not the state, around whose zeros a smooth pulse may be narrow.
        kinks, jumps: whether it has switches at which its value is continuous, and others.
        timed: whether the model read the time.
        opaque: whether it used plain numbers.
    """

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.edges: list[Tensor] = []
        self.centres: list[Tensor] = []
        self.kinks = self.jumps = self.timed = self.opaque = False
        self._exact = 0  # how many tensors were converted before the first plain number
        self._of_time: dict[int, Tensor] = {}
        self._of_state: dict[int, Tensor] = {}

    def follow(self, time: Tensor, state: Tensor) -> None:
        self._of_time[id(time)], self._of_state[id(state)] = time, state

    @property
    def rounded(self) -> bool:
        """Whether plain numbers came back as float32."""
        return self.opaque and any(tensor.dtype in NARROW for tensor in self.converted[self._exact :])

    def apply(self, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result, name = super().apply(func, args, kwargs), getattr(func, "__name__", "").strip("_")
        if not self.opaque and func in ESCAPES:
            self.opaque, self._exact = True, len(self.converted)
        self.jumps |= name in _LOOKUPS
        if self._of_time:
            self._note(name, args, kwargs, result)
        return result

    def _note(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        if name in _KINKS or name in _JUMPS:
            self.kinks, self.jumps = self.kinks or name in _KINKS, self.jumps or name in _JUMPS
            self.edges += [edge.reshape(-1) for edge in _edges(name, [*args, *kwargs.values()], result)]
        given = tree_leaves((args, kwargs))
        self.timed |= any(id(arg) in self._of_time for arg in given)
        timed = [arg for arg in given if id(arg) in self._of_time and id(arg) not in self._of_state]
        if name in _BENDS or (name == "mul" and len(timed) == 2):
            self.centres += [arg.reshape(-1).clone() for arg in timed]
        made = [
            item for item in tree_leaves(args[0] if name == "setitem" else result) if isinstance(item, Tensor)
        ]
        for followed in (self._of_time, self._of_state):
            if any(id(arg) in followed for arg in given):
                followed.update({id(item): item for item in made})


def _edges(name: str, args: Sequence[Any], result: Tensor) -> list[Tensor]:
    first, *others = (arg for arg in args if type(arg) in (int, float) or isinstance(arg, Tensor))
    if name in ("remainder", "mod", "fmod"):
        return [others[0] - result]
    if name in ("floor", "ceil", "round", "floordiv"):
        return [torch.remainder(first / (others or [1])[0] + 0.5 * (name == "round"), 1) - 1]
    return [first - other for other in (others if others and name != "heaviside" else [0])]


def probes_ahead(calls: Sequence[Watching]) -> list[Tensor]:
    """The times to the next zeros, from calls now, a short time later, and ``CAUTION`` such times later.

    They are in units of that short time.
    """
    counts = []
    for kind in ("edges", "centres"):
        for now, soon, later in zip(*(getattr(call, kind) for call in calls), strict=False):
            if now.shape == soon.shape == later.shape:
                count, straight = now / (now - soon), CAUTION * (soon - now)
                bent = (later - now - straight).abs() > 1e-5 * straight.abs() + 1e-9 * now.abs()
                if kind == "edges":
                    count = torch.where(count > 0, count, math.inf)
                    counts.append(torch.where(bent, count.clamp(max=CAUTION), count))
                else:
                    counts.append(torch.where(~bent & (count > 1 - OFF_CENTRE), count + OFF_CENTRE, math.inf))
    return counts
