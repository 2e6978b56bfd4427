"""The graph of one member's derivative, and the programs that are made from it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property, partial

import numpy as np

from torchsysid.compiler.errors import TooLarge, Unsupported
from torchsysid.compiler.graph import (
    ONE,
    TRUE,
    Node,
    blend,
    ordered,
    sources,
    substitute,
    total,
    var,
    variables,
)
from torchsysid.compiler.trace import Trace
from torchsysid.ode.adjoint.probe import Probe, arbitrary
from torchsysid.ode.adjoint.reverse import Reverse
from torchsysid.ode.dropin.member_lowering import MemberLowering
from torchsysid.ode.dropin.members import Codebook, Coupled, Division, divisions
from torchsysid.ode.program import Equations, Program, Readout
from torchsysid.ode.switches import count_kinks, moving_steps

#: The most parameters that the probe's direction includes. A network's weights would double its cost.
PROBED = 64
#: The size of one member beyond which compiling takes long. A network's weight counts as two operations.
MAX_MEMBER_WORK, WORK_PER_STATE = 12_000, 10
#: Operations of a whole batch beyond which torch's matrix products are as fast, unless a member is small.
MAX_BATCH_WORK, SMALL_MEMBER = 1_500_000, 1_000
#: So many kinks double the steps that a gradient needs.
DOUBLING_KINKS = 8


class Field:
    """A traced function, for members that are solved one to a lane.

    A lane's parameters ``p`` are a 1, its initial state and its own values. The shared values are the trace's
    constants ``c`` followed by the captured tensors ``g``, and ``own`` says which of them each lane's are.
    """

    def __init__(self, trace: Trace, division: Division, backwards: bool, guessing: bool) -> None:
        self.count = division.count
        self.n = sum(map(math.prod, division.shapes)) // self.count
        book = Codebook(division, len(trace.constants), 1 + self.n, guessing)
        lowered = trace.lower_with(partial(MemberLowering, book))
        if len(lowered.outputs) != len(division.shapes):
            raise Unsupported("a derivative that has not as many parts as the state")
        rates = [node for output in lowered.outputs for node in output]
        if lowered.valid is not TRUE:
            rates = [blend(lowered.valid, rate, math.nan) for rate in rates]
        now = var("origin") - var("t") if backwards else var("origin") + var("t")
        #: By the user's time, and by the time since the start.
        self.slopes = substitute(rates, {var("t"): now})
        self.rates = [-slope for slope in self.slopes] if backwards else self.slopes
        self.order, self.own = division.order(), book.own()
        self.width = 1 + self.n + self.own.shape[1]
        self.places = {"c": 0, "g": len(trace.constants)}

        nodes = sources(self.rates)
        self.timed = var("origin") in nodes
        self.work = sum(node.op != "var" for node in nodes)
        self.kinks = count_kinks(self.rates)
        self.shared = [node for node in nodes if node.op == "var" and node.value[0] == "g"]
        #: Where the gradients for ``shared`` belong among the shared values.
        self.targets = np.array([self.places["g"] + node.value[1] for node in self.shared], dtype=np.int64)
        #: The switches whose moment depends on the state or on parameters.
        self.jumps = moving_steps(self.rates, {"p", "g"})
        self.smooth = not moving_steps(self.rates, {"t"})
        self._programs: dict[tuple[str, bool], Program] = {}

    def require_gain(self) -> None:
        """Raise ``TooLarge`` if torchdiffeq does as well. Across a jump it does not, however fast it is."""
        size = self.work + WORK_PER_STATE * self.n
        cost = self.work * (1 + self.kinks / DOUBLING_KINKS)
        slower = cost > SMALL_MEMBER and cost * self.count > MAX_BATCH_WORK
        if self.smooth and (slower or size > MAX_MEMBER_WORK):
            raise TooLarge("so large a model")
        if size > 2 * MAX_MEMBER_WORK:
            raise Unsupported("so large a model, whose switches torchdiffeq may miss")

    def program(self, use: str, implicit: bool = False) -> Program:
        """The program that stores, at each row, the ``"states"``, their ``"slopes"``, or the states and their
        ``"sensitivities"`` for ``p`` and ``shared``."""
        if (use, implicit) not in self._programs:
            self._programs[use, implicit] = self._program(use, implicit)
        return self._programs[use, implicit]

    def _program(self, use: str, implicit: bool) -> Program:
        rates, values, width = self.rates, variables("x", self.n), self.width
        if use == "slopes":
            values = substitute(self.slopes, {var("t"): var("row")})
        elif use == "sensitivities":
            rates = substitute(rates, {node: var("p", width + k) for k, node in enumerate(self.shared)})
            width += len(self.shared)
        directions = width if use == "sensitivities" else 0
        # The job's longest step may be the user's max_step.
        return Program(
            self._equations(rates, width),
            Readout(values, True, 1),
            self.places,
            directions,
            implicit,
            limited=True,
        )

    def _equations(self, rates: Sequence[Node], width: int) -> Equations:
        return Equations(variables("p", 1 + self.n)[1:], rates, width)

    @cached_property
    def reverse(self) -> Reverse:
        """For the gradient of the states times the cells of each row, for ``p`` after its 1, and for ``shared``."""
        wanted = variables("p", self.width)[1:]
        read = [node for node in ordered(self.rates) if node.op == "var" and node.value[0] in ("p", "g")]
        varied = wanted[: self.n] + read * (len(read) <= PROBED)
        tangents = {
            node: (ONE + abs(node)) * k
            for node, k in zip(varied, arbitrary(len(varied)).tolist(), strict=True)
        }
        equations, readout = self._equations(self.rates, self.width), Readout([], True, 1)
        probe = Probe(
            equations, readout, self.places, 1, False, limited=True, persists=True, tangents=tangents
        )
        loss = total(var("row", i) * var("x", i) for i in range(self.n))
        return Reverse(probe, loss, self.n, wanted, self.shared, self.jumps)


def field_of(trace: Trace, shapes: tuple[tuple[int, ...], ...], backwards: bool) -> Field:
    """The field with the most members that the function provably treats apart."""
    *batched, whole = divisions(shapes)
    for division in batched:
        for guessing in (True, False):
            try:
                return Field(trace, division, backwards, guessing)
            except (Coupled, TooLarge):
                continue
    return Field(trace, whole, backwards, False)
