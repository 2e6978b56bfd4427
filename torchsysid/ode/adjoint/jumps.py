"""What a jump of the derivative adds to the gradient, when its moment depends on the state or on parameters.

If the derivative goes from f- to f+ where an edge g(t, x, parameters) is zero, a change dg of the edge moves
the state by (f+ - f-) dg / g', with g' the edge's rate under f-. This is the saltation of hybrid systems.

Here ``x`` and ``t`` are the end of a solver's step, and ``earlier x`` and ``earlier t`` its start. Error
control keeps a step across a jump short, so its end serves as the point of crossing.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torchsysid.compiler.derivatives import push_forward
from torchsysid.compiler.graph import (
    CONDITIONS,
    ONE,
    TRUE,
    ZERO,
    Node,
    apply,
    blend,
    equal,
    indicator,
    ordered,
    substitute,
    var,
    variables,
)


class Crossings(NamedTuple):
    """The graphs for the switches of a derivative."""

    crossed: list[Node]  # 1 for each switch whose edge the step crossed
    rates: list[Node]  # with each switch as it was at the start, where its entry of ``held`` is 1
    edges: list[Node]
    weights: list[Node]  # from f- in ``slope``, and each switch's adjoint times (f+ - f-) in ``change``


def crossings(rates: Sequence[Node], switches: Sequence[Node]) -> Crossings:
    """``switches`` are comparisons and roundings. The variable ``elapsed`` is 0 in the first step."""
    state = variables("x", len(rates))
    earlier = {
        var("t"): var("earlier t"),
        **dict(zip(state, variables("earlier x", len(state)), strict=True)),
    }
    old = dict(zip(switches, substitute(switches, earlier), strict=True))

    # A switch that only follows another, as a comparison of a remainder does, has not crossed its own edge.
    before = _rebuilt(rates, old, dict.fromkeys(switches, TRUE))
    live = [apply(switch.op, *(before[arg] for arg in switch.args)) for switch in switches]
    crossed = [indicator(_differ(now, then)) for now, then in zip(live, old.values(), strict=True)]

    # An old branch may have left its domain, as a root does that the switch guards.
    held = _rebuilt(rates, old, {switch: var("held", k) > 0 for k, switch in enumerate(switches)})
    pairs = zip(map(held.__getitem__, rates), substitute(rates, earlier), strict=True)
    slopes = [blend(equal(slope, slope), slope, start) if slope.risky else slope for slope, start in pairs]

    motion = {var("t"): ONE, **dict(zip(state, variables("slope", len(state)), strict=True))}
    edges, weights = [], []
    for k, speed in enumerate(push_forward([_edge(now) for now in live], motion)):
        starts_on_it = equal(var("elapsed"), 0) & equal(_edge(old[switches[k]]), 0)
        idle = equal(var("change", k), 0) | equal(speed, 0) | starts_on_it
        edges.append(blend(idle, ZERO, _edge(live[k])))
        weights.append(var("change", k) / speed)
    return Crossings(crossed, slopes, edges, weights)


def _rebuilt(rates: Sequence[Node], old: Mapping[Node, Node], held: Mapping[Node, Node]) -> dict[Node, Node]:
    """Each node of the rates, with a switch at its ``old`` value where its condition in ``held`` is true."""
    new: dict[Node, Node] = {}
    for node in ordered(rates):
        new[node] = apply(node.op, *(new[arg] for arg in node.args)) if node.args else node
        keep = held.get(node)
        if keep is TRUE:
            new[node] = old[node]
        elif keep is not None and node.op in CONDITIONS:
            new[node] = (keep & old[node]) | (~keep & new[node])
        elif keep is not None:
            new[node] = blend(keep, old[node], new[node])
    return new


def _differ(a: Node, b: Node) -> Node:
    return (a & ~b) | (b & ~a) if a.op in CONDITIONS else ~equal(a, b)


def _edge(switch: Node) -> Node:
    return switch.args[0] - switch.args[1] if switch.op in CONDITIONS else switch.args[0]
