"""What a jump of the derivative adds to the gradient, when its moment depends on the state or on parameters.

If the derivative goes from f- to f+ where an edge g(t, x, parameters) is zero, moving the edge by dg moves the
state by (f+ - f-) dg / g', with g' the edge's rate under f-. Hiskens and Pai, "Trajectory sensitivity analysis
of hybrid systems", IEEE Transactions on Circuits and Systems I, 2000.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from torchsysid.compiler.derivatives import push_forward
from torchsysid.compiler.graph import (
    CONDITIONS,
    ONE,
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

    # A step that only follows another, as a comparison of a remainder does, has not crossed its own edge.
    before = _rebuilt(rates, old, {})
    live = {step: apply(step.op, *(before[arg] for arg in step.args)) for step in steps}
    crossed = {step: _differ(live[step], old[step]) for step in steps}
    edges = [_edge(live[step]) for step in steps]
    slopes = [before[rate] for rate in rates]
    speeds = push_forward(edges, {var("t"): ONE, **dict(zip(state, slopes, strict=True))})

    # Edges that are crossed together are let go one at a time, and share the speed from before them all.
    weights, held = [], dict(crossed)
    for step, speed in zip(steps, speeds, strict=True):
        del held[step]
        after = _rebuilt(rates, old, held, True)
        changes = [
            (a, after[rate] - slope)
            for a, rate, slope in zip(adjoint, rates, slopes, strict=True)
            if after[rate] is not slope
        ]
        slopes = [after[rate] for rate in rates]
        starts_on_it = equal(var("elapsed"), 0) & equal(_edge(old[step]), 0)
        counts = crossed[step] & ~equal(speed, 0) & ~starts_on_it
        weights.append(blend(counts, total(a * change for a, change in changes) / speed, ZERO))
    return [blend(equal(weight, 0), ZERO, edge) for edge, weight in zip(edges, weights, strict=True)], weights


def _rebuilt(
    rates: Sequence[Node], old: Mapping[Node, Node], held: Mapping[Node, Node], some: bool = False
) -> dict[Node, Node]:
    """Each node, with the steps at their ``old`` values: all of them, or ``some``, where ``held`` says so."""
    new: dict[Node, Node] = {}
    for node in ordered(rates):
        new[node] = apply(node.op, *(new[arg] for arg in node.args)) if node.args else node
        if node in old and not some:
            new[node] = old[node]
        elif node in held:
            keep = held[node]
            if node.op in CONDITIONS:
                new[node] = (keep & old[node]) | (~keep & new[node])
            else:
                new[node] = blend(keep, old[node], new[node])
    return new


def _differ(a: Node, b: Node) -> Node:
    return (a & ~b) | (b & ~a) if a.op in CONDITIONS else ~equal(a, b)


def _edge(step: Node) -> Node:
    return step.args[0] - step.args[1] if step.op in CONDITIONS else step.args[0]
