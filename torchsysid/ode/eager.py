"""A system's functions on batches of lanes, run by torch itself."""

from __future__ import annotations

import math
from collections.abc import Sequence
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
    ) -> tuple[Watching, list[Tensor]]:
        call = Watching(self.system.free.stand_ins(theta), theta.device, theta.sum())
        args = [arg.clone() for arg in args]  # the model may write into them
        if watch:
            call.follow(*args[:2])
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
        try:
            calls = [self._run("rate", theta, (t, x, u), True)[0] for t, u in zip(times, inputs, strict=True)]
        except REJECTIONS:
            calls = []
        return (torch.cat([theta.new_full((1,), math.inf), *probes_ahead(calls)]).min(),)
