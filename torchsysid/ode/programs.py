"""From the traces of an ``ODE`` to its programs, one for each use. Models with equal forms share them."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import cached_property, lru_cache
from itertools import accumulate
from typing import NamedTuple

from torchsysid.compiler.graph import ONE, TRUE, Node, blend, substitute, var, variables
from torchsysid.compiler.trace import Form, Lowered
from torchsysid.ode.adjoint.probe import Probe
from torchsysid.ode.adjoint.reverse import Reverse
from torchsysid.ode.program import Equations, Program, Readout, at_time

#: How many distinct models keep their code in memory.
KEPT = 64
_CONSTANTS = ("start constants", "rate constants", "row constants")


class Shape(NamedTuple):
    """What shapes a model's code beside its traces."""

    parameters: int
    directions: int
    degrees: tuple[int, ...]
    algebraic: tuple[int, ...]
    doses: tuple[tuple[int, int], ...]  # a state, and a column of the segments
    measurements: int


class Programs:
    """Each is made when it is first needed. ``forms`` are those of the start, the derivative and a row."""

    def __init__(self, forms: tuple[Form, ...], shape: Shape) -> None:
        self.shape, traces = shape, [form.trace for form in forms]
        starts = accumulate((len(trace.constants) for trace in traces), initial=0)
        self.offsets = dict(zip(_CONSTANTS, starts, strict=False))
        start, rate, row = (
            _checked(trace.lower(name)) for trace, name in zip(traces, _CONSTANTS, strict=True)
        )
        now = (var("origin") + var("t"), var("t"), shape.degrees)
        self.equations = Equations(
            at_time(start[0], *now),
            at_time(rate[0], *now),
            shape.parameters,
            1 + sum(shape.degrees) + len(shape.degrees) + len(shape.doses),
            shape.algebraic,
            [(state, var("segment", column)) for state, column in shape.doses],
        )
        m = shape.measurements
        self.row_width = 2 + 2 * m
        cells = {var("y", k): var("row", 2 + k) for k in range(m)}
        cells |= {var("weight", k): var("row", 2 + m + k) for k in range(m)}
        self.row = [
            substitute(at_time(nodes, var("row", 1), var("row", 0), shape.degrees), cells) for nodes in row
        ]
        self._made: dict[tuple[str, bool, int], Program] = {}

    def get(self, use: str, implicit: bool, parts: int = 1) -> Program:
        """For the ``"rows"``, the ``"loss"``, its ``"gradient"`` or its ``"expansion"``."""
        key = (use, implicit, parts)
        if key not in self._made:
            if use == "rows":
                readout = Readout([node for nodes in self.row for node in nodes], True, self.row_width)
            elif use == "expansion":  # a lane with only some of the directions cannot sum their products
                readout = Readout(self.row[0] + self.row[1], parts > 1, self.row_width, [ONE, *self.row[2]])
            else:
                readout = Readout(self.row[0], False, self.row_width)
            directions = self.shape.directions if use in ("gradient", "expansion") else 0
            self._made[key] = Program(self.equations, readout, self.offsets, directions, implicit, parts)
        return self._made[key]

    @cached_property
    def reverse(self) -> Reverse:
        """For the gradient of the loss. A lane's parameters are followed by the probe's direction."""
        count, size = self.shape.parameters, self.shape.directions
        p = variables("p", count + size)
        equations, readout = replace(self.equations, parameters=len(p)), Readout([], True, self.row_width)
        tangents = dict(zip(p[:size], p[count:], strict=True))
        probe = Probe(equations, readout, self.offsets, 1, False, tangents=tangents)
        return Reverse(probe, self.row[0][0], self.row_width, p[:size])


programs_of = lru_cache(KEPT)(Programs)


def _checked(lowered: Lowered) -> list[list[Node]]:
    """The flat outputs, the first of them NaN where a check failed."""
    first, *others = [list(output.flat) for output in lowered.outputs]
    if lowered.valid is not TRUE:
        first = [blend(lowered.valid, node, math.nan) for node in first]
    return [first, *others]
