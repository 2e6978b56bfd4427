"""The graph of one member's derivative, and the programs that are made from it."""

from __future__ import annotations

import math
import random
from collections.abc import Sequence
from functools import cached_property, partial

import numpy as np

from torchsysid.compiler.derivatives import push_forward
from torchsysid.compiler.errors import TooLarge, Unsupported
from torchsysid.compiler.graph import ONE, TRUE, Node, blend, ordered, sources, substitute, var, variables
from torchsysid.compiler.routine import Block, Place, Routine, stores
from torchsysid.compiler.tracing import Trace
from torchsysid.ode.dropin.member_lowering import MemberLowering
from torchsysid.ode.dropin.members import Codebook, Coupled, Division, divisions
from torchsysid.ode.kernel.layout import Layout
from torchsysid.ode.program import Equations, Program, Readout
from torchsysid.ode.switches import moving_steps

#: The most parameters that the probe's direction includes. A network's weights would double its cost.
PROBED = 64
#: The size of one member beyond which compiling takes long. A network's weight counts as two operations.
MAX_MEMBER_WORK, WORK_PER_STATE = 6_000, 10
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
        self.kinks = sum(
            node.op in ("lt", "le", "min", "max", "abs") and "x" in nodes[node] for node in nodes
        )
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
        ``"sensitivities"`` for ``p`` and ``shared``. The ``"probe"`` stores nothing."""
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
        equations = Equations(variables("p", 1 + self.n)[1:], rates, width)
        if use == "probe":
            return _Probed(equations, Readout([], True, 1), self.places, 1, False)
        directions = width if use == "sensitivities" else 0
        return _Limited(equations, Readout(values, True, 1), self.places, directions, implicit)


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


class _Limited(Program):
    """Always keeps to the job's longest step, which may be the user's ``max_step``."""

    @cached_property
    def layout(self) -> Layout:
        return super().layout._replace(timed=1)


class _Probed(_Limited):
    """Carries one sensitivity, along an arbitrary direction, for the error control alone.

    A state at rest needs no steps, but its gradient does. Steps that resolve the probe resolve the gradient.
    """

    def _with_sensitivities(
        self,
        values: Sequence[Node],
        places: dict[str, Place],
        to: int | None = None,
        scales: Sequence[Node] | None = None,
    ) -> Routine:
        read = [node for node in ordered(values) if node.op == "var"]
        varied = [node for node in read if node.value[0] in ("p", "g")]
        if len(varied) > PROBED and values is self.equations.rates:
            varied = []
        draw = random.Random(0)
        tangents = {
            node: (ONE + abs(node)) * (draw.choice((-1, 1)) * draw.uniform(0.3, 1)) for node in varied
        }
        tangents |= {node: var("dx", node.value[1]) for node in read if node.value[0] == "x"}
        both = [*values, *push_forward(values, tangents)]
        return Routine([Block(stores("out", both))], places | {"out": Place(to or 0, moves=to is None)})
