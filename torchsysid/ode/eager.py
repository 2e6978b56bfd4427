"""A system's functions on batches of lanes, run by torch itself."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from torchsysid.core.batching import Batched
from torchsysid.core.calling import REJECTIONS, stack_nested
from torchsysid.data.signals import input_values
from torchsysid.ode.system import System
from torchsysid.ode.watching import CAUTION, Watching, probes_ahead


class EagerSystem:
    """Every method takes ``[lanes, ...]`` tensors, and gives NaN in a lane that the model rejects.

    Times are a lane's ``origin`` and the time ``t`` since then. ``segment`` is each lane's row of that table.

    Attributes:
        timed: whether the derivative has read the time or has a switch, so that steps must be limited.
        kinks, jumps: whether it has a switch that is continuous, or one that may not be.
        rounded: whether plain numbers came back as float32, as from ``torch.Tensor([a, b])``.
        escaped: whether a value that needs a gradient became a plain number.
    """

    def __init__(self, system: System) -> None:
        self.system = system
        self.timed = self.kinks = self.opaque = self._jumps = self.rounded = self.escaped = False
        self._shapes: dict[str, list[torch.Size]] = {}
        times_and_inputs = {"initial": (1,), "rate": (1, 3), "terms": (), "outputs": ()}
        self._batched = {
            name: Batched(partial(self._lane, name), at) for name, at in times_and_inputs.items()
        }
        self._ahead = Batched(self._lane_ahead, (2, 3))

    @property
    def looping(self) -> bool:
        return self._batched["rate"].looping

    @property
    def jumps(self) -> bool:
        """Plain numbers may hide one, unless ``vmap`` has shown that they come from the time and inputs alone."""
        return self._jumps or (self.opaque and self._ahead.looping)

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

    def rate_for(self, theta: Tensor) -> Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]:
        """``rate`` for many calls. Where all lanes have the same parameters, they share the first lane's."""
        own_gradients = theta.requires_grad and not self.system.free.shared_only
        if len(theta) > 1 and (own_gradients or not (theta == theta[:1]).all()):
            return partial(self.rate, theta)
        shared = Batched(partial(self._with, "rate", self.system.free.stand_ins(theta[0])), (0, 2))
        return lambda origin, t, x, segment: shared(origin + t, x, self.inputs(segment, t))[0]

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
        self,
        name: str,
        values: dict[int, Tensor],
        args: Sequence[Tensor],
        batched: Tensor,
        watch: bool = False,
    ) -> tuple[Watching, list[Tensor]]:
        call = Watching(values, batched.device, batched)
        args = [arg.clone() for arg in args]  # the model may write into them
        if watch:
            call.follow(*args[:2])
        with call:
            results = [stack_nested(result, call.device) for result in getattr(self.system, name)(*args)]
        results = [call.resolve(result).double() for result in results]
        self.kinks |= call.kinks
        self._jumps |= call.jumps
        self.opaque |= call.opaque
        self.timed |= call.timed or bool(call.edges)
        self.rounded |= call.rounded
        self.escaped |= call.escaped
        return call, results

    def _lane(self, name: str, theta: Tensor, *args: Tensor) -> tuple[Tensor, ...]:
        return self._with(name, self.system.free.stand_ins(theta), *args, batched=theta)

    def _with(
        self, name: str, values: dict[int, Tensor], *args: Tensor, batched: Tensor | None = None
    ) -> tuple[Tensor, ...]:
        """One lane's results. ``batched`` is an argument that differs between lanes, by default the state."""
        batched = args[1] if batched is None else batched
        try:
            call, results = self._run(name, values, args, batched)
        except REJECTIONS:
            if name not in self._shapes:
                raise
            return tuple(batched.new_full(shape, math.nan) for shape in self._shapes[name])
        if name in ("initial", "rate"):
            self.system.check_state("forward" if name == "rate" else name, results[0].shape)
        results = [result.reshape(-1) for result in results]
        self._shapes[name] = [result.shape for result in results]
        return (torch.where(call.valid(), results[0], math.nan) if call.checks else results[0], *results[1:])

    def _lane_ahead(self, theta: Tensor, x: Tensor, times: Tensor, inputs: Tensor) -> tuple[Tensor]:
        """The time to the next switch, in units of the distance between the first two of three times."""
        try:
            values = self.system.free.stand_ins(theta)
            calls = [
                self._run("rate", values, (t, x, u), x, True)[0] for t, u in zip(times, inputs, strict=True)
            ]
        except REJECTIONS:
            calls = []
        return (torch.cat([theta.new_full((1,), math.inf), *probes_ahead(calls)]).min(),)
