"""Generate the routines that the kernel calls, from the graph of a model."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from torchsysid.compiler.derivatives import gradient
from torchsysid.compiler.graph import (
    ONE,
    ZERO,
    Node,
    blend,
    const,
    equal,
    ordered,
    substitute,
    total,
    var,
    variables,
)
from torchsysid.compiler.routine import Block, Place, Routine, stores
from torchsysid.data.signals import input_values
from torchsysid.ode.elimination import eliminate
from torchsysid.ode.kernel.layout import Layout
from torchsysid.ode.switches import count_kinks, has_level_switch, has_moving_jump, time_ahead


@dataclass(eq=False)
class Equations:
    """A model as nodes. They read the arrays ``x``, ``p``, ``segment``, the time ``t`` since the start, the
    start ``origin``, and arrays of constants."""

    start: Sequence[Node]
    rates: Sequence[Node]
    parameters: int
    segment_width: int = 1
    algebraic: Sequence[int] = ()
    doses: Sequence[tuple[int, Node]] = ()  # a state, and what a new segment adds to it

    @cached_property
    def ahead(self) -> Node:
        return time_ahead(self.rates)

    @cached_property
    def slopes(self) -> list[dict[Node, Node]]:
        """The derivatives of each rate for the states and the time."""
        return [gradient(rate, ("x", "t")) for rate in self.rates]

    @cached_property
    def elimination(self) -> tuple[Block, Block] | None:
        entries = [(i, v.value[1]) for i, row in enumerate(self.slopes) for v in row if v is not var("t")]
        return eliminate(len(self.rates), entries)

    @cached_property
    def jumps(self) -> bool:
        """Whether sensitivities would be wrong."""
        return has_moving_jump(self.rates)

    @cached_property
    def kinks(self) -> int:
        return count_kinks(self.rates)


class Readout(NamedTuple):
    """What the kernel computes at each row, from the arrays of the equations and from ``row``.

    If rows are not stored, the first value is summed, and the outer products of the others' gradients.
    ``scales`` multiply the gradients of the values.
    """

    values: Sequence[Node]
    store: bool
    row_width: int
    scales: Sequence[Node] | None = None


@dataclass(eq=False)
class Program:
    """The routines for one use of a model.

    Args:
        constants: the name of each array of constants -> where it starts in ``c``.
        directions: for how many of the first parameters sensitivities are carried.
        parts: among how many lanes those are dealt out. Each then has its number as one more parameter, and
            lane k carries the directions k, k + parts, ...
        limited: always keep to the job's longest step.
        persists: keep the lanes that turn out stiff.
    """

    equations: Equations
    readout: Readout
    constants: Mapping[str, int]
    directions: int
    implicit: bool
    parts: int = 1
    limited: bool = False
    persists: bool = False
    compiled: dict[str, Any] = field(default_factory=dict)  # by the type of device

    @cached_property
    def layout(self) -> Layout:
        equations = self.equations
        return Layout.plan(
            n=len(equations.rates),
            directions=-(-self.directions // self.parts),
            parameters=equations.parameters + (self.parts > 1),
            segment_width=equations.segment_width,
            row_width=self.readout.row_width,
            values=len(self.readout.values),
            store=self.readout.store,
            implicit=self.implicit,
            algebraic=bool(equations.algebraic),
            breaks=equations.ahead is not const(math.inf),
            timed=self.limited
            or var("origin") in ordered(equations.rates)
            or has_level_switch(equations.rates),
            sparse=self.implicit and equations.elimination is not None,
            persists=self.persists,
        )

    def routines(self) -> list[Routine]:
        """In the order of their numbers in ``kernel.layout``."""
        m, equations = self.layout, self.equations
        places = {name: Place(start, shared=True) for name, start in self.constants.items()}
        for name in (
            "origin",
            "gate",
            "ahead",
            "p",
            "segment",
            "row",
            "mass",
            "drift",
            "along",
            "jacobian",
            "lu",
        ):
            places[name] = Place(getattr(m, name))
        at_stage = places | {"t": Place(m.t), "x": Place(m.y), "dx": Place(m.y + m.n, m.n)}
        at_base = places | {"t": Place(m.base_time), "x": Place(m.x), "dx": Place(m.x + m.n, m.n)}

        start = self.with_sensitivities(equations.start, at_stage)
        mass = Block(stores("mass", [ZERO if i in equations.algebraic else ONE for i in range(m.n)]))
        dosed = {i: total(amount for j, amount in equations.doses if j == i) for i, _ in equations.doses}
        routines = [
            start._replace(blocks=[*start.blocks, mass]),
            self.with_sensitivities(equations.rates, at_stage),
            self.with_sensitivities(self.readout.values, at_stage, m.out, self.readout.scales),
            Routine(
                [Block([("x", i, var("x", i) + var("gate") * amount) for i, amount in dosed.items()])],
                at_base,
            ),
            Routine([Block(stores("ahead", [equations.ahead]))], at_stage),
        ]
        return routines + self._second_order(at_base) if self.implicit else routines

    def _second_order(self, places: dict[str, Place]) -> list[Routine]:
        n = self.layout.n
        columns = {variable: j for j, variable in enumerate([*variables("x", n), var("t")])}
        slopes = self.equations.slopes
        entries = [
            ("jacobian", i * n + columns[variable], slope) if columns[variable] < n else ("drift", i, slope)
            for i, row in enumerate(slopes)
            for variable, slope in row.items()
        ]
        products = [total(slope * var("along", columns[v]) for v, slope in row.items()) for row in slopes]
        curvature = self.with_sensitivities(products if self.directions else [], places)
        routines = [Routine([Block(entries)], places), curvature._replace(blocks=curvature.blocks[1:])]
        at_caller = places | {"out": Place(0, moves=True)}
        return routines + [Routine([block], at_caller) for block in self.equations.elimination or ()]

    def with_sensitivities(
        self,
        values: Sequence[Node],
        places: dict[str, Place],
        to: int | None = None,
        scales: Sequence[Node] | None = None,
    ) -> Routine:
        """Stores ``values`` at ``to`` (by default at the caller's offset), then their sensitivities.

        Partial derivatives are computed once. A loop applies those for the states to each direction, and
        those for the parameters are added after it.
        """
        count, offset, moves = len(values), to or 0, to is None
        places = places | {"out": Place(offset, moves=moves), "dout": Place(offset + count, count, moves)}
        blocks = [Block(stores("out", values))]
        if self.directions:
            through_states, direct = [], []
            for i, (value, scale) in enumerate(zip(values, scales or [ONE] * count, strict=True)):
                slopes: list[Any] = [
                    (*v.value, scale * slope) for v, slope in gradient(value, ("x", "p")).items()
                ]
                through_states.append(total(slope * var("dx", j) for name, j, slope in slopes if name == "x"))
                direct += [
                    ((1 + j // self.parts) * count + i, self._in_its_lane(j, slope))
                    for name, j, slope in slopes
                    if name == "p" and j < self.directions
                ]
            blocks.append(Block(stores("dout", through_states), self.layout.directions))
            sums: dict[int, Node] = {}
            for k, slope in direct:
                sums[k] = sums.get(k, var("out", k)) + slope
            blocks.append(Block([("out", k, value) for k, value in sums.items()]))
        return Routine(blocks, places)

    def _in_its_lane(self, direction: int, slope: Node) -> Node:
        mine = equal(var("p", self.equations.parameters), direction % self.parts)
        return slope if self.parts == 1 else blend(mine, slope, ZERO)


def at_time(nodes: Sequence[Node], absolute: Node, elapsed: Node, degrees: Sequence[int]) -> list[Node]:
    """Traced nodes with their time ``t`` and their inputs ``u`` put in the kernel's terms."""
    inputs = input_values(lambda column: var("segment", column), elapsed, degrees)
    return substitute(nodes, {var("t"): absolute} | {var("u", k): value for k, value in enumerate(inputs)})
