"""A system's functions on batches of lanes, run by torch itself."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchsysid.core.batching import Batched
from torchsysid.core.calling import ESCAPES, NARROW, REJECTIONS, Calling, stack_nested
from torchsysid.data.signals import input_values
from torchsysid.ode.system import System

_SWITCHES = frozenset(
    "lt le gt ge less greater less_equal greater_equal sign sgn heaviside floor ceil round remainder mod fmod "
    "floordiv relu abs maximum minimum clamp clamp_min clamp_max".split()
)
_LOOKUPS = frozenset("searchsorted bucketize argmax argmin sort long int".split())
#: A switch that is not linear in time is looked for again after this many of the short probes.
CAUTION = 5e4


class _Watching(Calling):
    """Notes whether the model reads ``time``, and each expression at whose zero it switches."""

    time: Tensor | None = None

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.edges: list[Tensor] = []
        self.timed = self.opaque = self.rounded = False

    def resolve(self, value: Any) -> Any:
        self.timed |= value is self.time and value is not None
        self.rounded |= (
            self.opaque
            and isinstance(value, Tensor)
            and value.dtype in NARROW
            and id(value) not in self.values
        )
        return super().resolve(value)

    def apply(self, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = super().apply(func, args, kwargs)
        name = getattr(func, "__name__", "").strip("_")
        self.opaque |= func in ESCAPES or name in _LOOKUPS
        if self.time is not None and name in _SWITCHES:
            first, *others = (
                a for a in (*args, *kwargs.values()) if type(a) in (int, float) or isinstance(a, Tensor)
            )
            if name in ("remainder", "mod", "fmod"):
                edges = [others[0] - result]
            elif name in ("floor", "ceil", "round", "floordiv"):
                edges = [torch.remainder(first / (others or [1])[0] + 0.5 * (name == "round"), 1) - 1]
            else:
                edges = [first - other for other in (others if others and name != "heaviside" else [0])]
            self.edges += [edge.reshape(-1) for edge in edges]
        return result


class EagerSystem:
    """Every method takes ``[lanes, ...]`` tensors, and gives NaN in a lane that the model rejects.

    Times are a lane's ``origin`` and the time ``t`` since then. ``segment`` is each lane's row of that table.

    Attributes:
        timed: whether the derivative has read the time or has a switch, so that steps must be limited.
        switches: whether it has a switch, or may hide one behind plain numbers.
        rounded: whether plain numbers came back as float32, as from ``torch.Tensor([a, b])``.
        escaped: whether a value that needs a gradient became a plain number.
    """

    def __init__(self, system: System) -> None:
        self.system = system
        self.timed = self.switches = self.rounded = self.escaped = False
        self._shapes: dict[str, list[torch.Size]] = {}
        times_and_inputs = {"initial": (1,), "rate": (1, 3), "terms": (), "outputs": ()}
        self._batched = {
            name: Batched(partial(self._lane, name), at) for name, at in times_and_inputs.items()
        }
        self._ahead = Batched(self._lane_ahead, (2, 3))

    @property
    def looping(self) -> bool:
        return self._batched["rate"].looping

    def inputs(self, segment: Tensor, t: Tensor) -> Tensor:
        """The values of the inputs, along a new last axis."""
        values = input_values(lambda column: segment[..., column], t, self.system.degrees)
        return (
            torch.stack([value.expand(t.shape) for value in values], dim=-1)
            if values
            else t[..., None][..., :0]
        )

    def initial(self, theta: Tensor, segment: Tensor) -> Tensor:
        return self._batched["initial"](theta, self.inputs(segment, segment[:, 0]))[0]

    def rate(self, theta: Tensor, origin: Tensor, t: Tensor, x: Tensor, segment: Tensor) -> Tensor:
        return self._batched["rate"](theta, origin + t, x, self.inputs(segment, t))[0]

    def dosed(self, x: Tensor, segment: Tensor, entering: Tensor) -> Tensor:
        """The states after the impulses of the lanes that are entering their segment."""
        states = list(self.system.declared.impulses.values())
        amounts = segment[:, self.system.first_dose :] * entering[:, None]
        return x.index_add(1, torch.tensor(states, dtype=torch.int64, device=x.device), amounts)

    def row_values(self, theta: Tensor, row: Tensor, x: Tensor, segment: Tensor) -> Tensor:
        """``System.terms`` side by side for rows with measurements, and otherwise ``System.outputs``."""
        cells = row[:, 2:].chunk(2, dim=1) if row.shape[1] > 2 else ()
        function = self._batched["terms" if cells else "outputs"]
        return torch.cat(function(theta, row[:, 1], x, self.inputs(segment, row[:, 0]), *cells), dim=1)

    def ahead(
        self, theta: Tensor, origin: Tensor, t: Tensor, x: Tensor, segment: Tensor, span: Tensor
    ) -> Tensor:
        """The time until the derivative's next switch, from how its comparisons move over a short time."""
        short = 1e-7 * span + 1e-13 * origin.abs()
        times = torch.stack([t, t + short, t + CAUTION * short], dim=1)
        with torch.no_grad():
            steps = self._ahead(theta, x, origin[:, None] + times, self.inputs(segment[:, None], times))[0]
        # A distant switch is first approached from just before it, since rounding blurs where it is.
        return steps * ((origin + times[:, 1]) - (origin + t)) * torch.where(steps > 100, 1 - 1e-5, 1.0)

    def _run(
        self, name: str, theta: Tensor, args: Sequence[Tensor], watch: bool
    ) -> tuple[_Watching, list[Tensor]]:
        call = _Watching(self.system.free.stand_ins(theta), theta.device, theta.sum())
        args = [arg.clone() for arg in args]  # the model may write into them
        call.time = args[0] if watch else None
        with call:
            results = [stack_nested(result, theta.device) for result in getattr(self.system, name)(*args)]
        results = [call.resolve(result).double() for result in results]
        self.switches |= call.opaque or bool(call.edges)
        self.timed |= call.timed or bool(call.edges)
        self.rounded |= call.rounded
        self.escaped |= call.escaped
        return call, results

    def _lane(self, name: str, theta: Tensor, *args: Tensor) -> tuple[Tensor, ...]:
        try:
            call, results = self._run(name, theta, args, False)
        except REJECTIONS:
            if name not in self._shapes:
                raise
            return tuple(theta.new_full(shape, math.nan) for shape in self._shapes[name])
        if name in ("initial", "rate"):
            self.system.check_state("forward" if name == "rate" else name, results[0].shape)
        results = [result.reshape(-1) for result in results]
        self._shapes[name] = [result.shape for result in results]
        return (torch.where(call.valid(), results[0], math.nan) if call.checks else results[0], *results[1:])

    def _lane_ahead(self, theta: Tensor, x: Tensor, times: Tensor, inputs: Tensor) -> tuple[Tensor]:
        """The time to the next switch, in units of the distance between the first two of three times."""
        steps = [theta.new_full((1,), math.inf)]
        try:
            probes = [
                self._run("rate", theta, (t, x, u), True)[0].edges for t, u in zip(times, inputs, strict=True)
            ]
        except REJECTIONS:
            probes = []
        for now, soon, later in zip(*probes, strict=False):
            if now.shape == soon.shape == later.shape:
                count, straight = now / (now - soon), CAUTION * (soon - now)
                steps.append(torch.where(count > 0, count, math.inf))
                steps.append(
                    torch.where(
                        (later - now - straight).abs() > 1e-5 * straight.abs() + 1e-9 * now.abs(),
                        CAUTION,
                        math.inf,
                    )
                )
        return (torch.cat(steps).min(),)
