"""What a jump of the derivative adds to the gradient, when its moment depends on the state or on parameters.

If the derivative goes from f- to f+ where an edge g(t, x, parameters) is zero, a change dg of the edge moves
the state by (f+ - f-) dg / g', with g' the edge's rate under f-. This is the saltation of hybrid systems.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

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
    ordered,
    substitute,
    total,
    var,
    variables,
)


def crossings(
    rates: Sequence[Node], steps: Sequence[Node], adjoint: Sequence[Node]
) -> tuple[list[Node], list[Node]]:
    """The edges of ``steps`` at the end of a solver's step, and the weight of each: 0 unless it was crossed.

    ``x`` and ``t`` are the end, ``earlier x`` and ``earlier t`` the start, and ``elapsed`` is 0 in the first
    step. Error control keeps a step across a jump short, so its end serves as the point of crossing.
    """
    state = variables("x", len(rates))
    earlier = dict(
        zip([var("t"), *state], [var("earlier t"), *variables("earlier x", len(rates))], strict=True)
    )
    old = dict(zip(steps, substitute(steps, earlier), strict=True))
    started = substitute(rates, earlier)

    def slopes_in(nodes: Mapping[Node, Node]) -> list[Node]:
        # An old branch may have left its domain, as a root does that the switch guards.
        pairs = zip(map(nodes.__getitem__, rates), started, strict=True)
        return [blend(equal(slope, slope), slope, start) if slope.risky else slope for slope, start in pairs]

    # A step that only follows another, as a comparison of a remainder does, has not crossed its own edge.
    before = _rebuilt(rates, old, dict.fromkeys(steps, TRUE))
    live = {step: apply(step.op, *(before[arg] for arg in step.args)) for step in steps}
    crossed = {step: _differ(live[step], old[step]) for step in steps}
    edges, slopes = [_edge(live[step]) for step in steps], slopes_in(before)
    speeds = push_forward(edges, {var("t"): ONE, **dict(zip(state, slopes, strict=True))})

    # Edges that are crossed together are let go one at a time, and share the speed from before them all.
    weights, held = [], dict(crossed)
    for step, speed in zip(steps, speeds, strict=True):
        del held[step]
        previous, slopes = slopes, slopes_in(_rebuilt(rates, old, held))
        triples = zip(adjoint, previous, slopes, strict=True)
        change = total(weight * (b - a) for weight, a, b in triples if a is not b)
        starts_on_it = equal(var("elapsed"), 0) & equal(_edge(old[step]), 0)
        weights.append(blend(crossed[step] & ~equal(speed, 0) & ~starts_on_it, change / speed, ZERO))
    return [blend(equal(weight, 0), ZERO, edge) for edge, weight in zip(edges, weights, strict=True)], weights


def _rebuilt(rates: Sequence[Node], old: Mapping[Node, Node], held: Mapping[Node, Node]) -> dict[Node, Node]:
    """Each node of the rates, with a step at its ``old`` value where its condition in ``held`` is true."""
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


def _edge(step: Node) -> Node:
    return step.args[0] - step.args[1] if step.op in CONDITIONS else step.args[0]
