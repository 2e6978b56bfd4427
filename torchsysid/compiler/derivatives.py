"""Exact, sparse derivatives of a scalar graph."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from torchsysid.compiler.graph import CONDITIONS, ONE, ZERO, Node, blend, const, equal, ordered, total
from torchsysid.compiler.ops import OPS


def pull_back(outputs: Sequence[Node], weights: Sequence[Node], names: Collection[str]) -> dict[Node, Node]:
    """The gradient of ``sum(weights * outputs)`` for the variables of the arrays ``names``.

    Variables with a structurally zero derivative are left out. A branch that is not taken adds exactly
    zero, even where its own derivative is NaN.
    """
    order = ordered(outputs)
    active: set[Node] = set()
    for node in order:
        if node.value[0] in names if node.op == "var" else _passes(node, active):
            active.add(node)

    terms: dict[Node, list[Node]] = defaultdict(list)
    for output, weight in zip(outputs, weights, strict=True):
        terms[output].append(weight)
    gated: set[Node] = set()  # nodes that some branch may leave unused
    gradient = {}
    for node in reversed(order):
        if node not in active or node not in terms:
            continue
        adjoint = total(terms.pop(node))
        if node.op == "var":
            gradient[node] = adjoint
            continue
        choice = _choice(node)
        for arg, term in _chosen(adjoint, *choice) if choice else _chained(node, adjoint, node in gated):
            if arg in active:
                terms[arg].append(term)
                if choice or node in gated:
                    gated.add(arg)
    return gradient


def push_forward(outputs: Sequence[Node], tangents: Mapping[Node, Node]) -> list[Node]:
    """The derivative of each output along the direction that ``tangents`` gives for some variables."""
    moved = dict(tangents)
    for node in ordered(outputs):
        if node.op in CONDITIONS or not any(arg in moved for arg in node.args):
            continue
        choice, rule = _choice(node), OPS[node.op].partials
        if choice:
            moved[node] = blend(choice[0], moved.get(choice[1], ZERO), moved.get(choice[2], ZERO))
        elif rule:
            pairs = zip(node.args, rule(node, *node.args), strict=True)
            moved[node] = total(moved[arg] * partial for arg, partial in pairs if arg in moved)
    return [moved.get(output, ZERO) for output in outputs]


def gradient(output: Node, names: Collection[str]) -> dict[Node, Node]:
    """Variable -> the derivative of ``output``, for the variables of the arrays ``names``."""
    return pull_back([output], [ONE], names)


def derivative(output: Node, variable: Node) -> Node:
    """The derivative of ``output`` for one variable."""
    return gradient(output, [variable.value[0]]).get(variable, ZERO)


def _passes(node: Node, active: set[Node]) -> bool:
    return node.op not in CONDITIONS and any(arg in active for arg in node.args)


def _choice(node: Node) -> tuple[Node, ...]:
    """The condition and the two branches of a node that picks one of its arguments."""
    if node.op in ("min", "max"):
        a, b = node.args
        return (a <= b if node.op == "min" else a >= b), a, b
    return node.args if node.op in ("select", "blend") else ()


def _chosen(adjoint: Node, condition: Node, yes: Node, no: Node) -> list[tuple[Node, Node]]:
    return [(yes, blend(condition, adjoint, ZERO)), (no, blend(condition, ZERO, adjoint))]


def _chained(node: Node, adjoint: Node, gated: bool) -> list[tuple[Node, Node]]:
    rule = OPS[node.op].partials
    if rule is None:
        return []
    terms = []
    for arg, partial in zip(node.args, map(const, rule(node, *node.args)), strict=True):
        term = -adjoint if partial is const(-1) else adjoint * partial
        terms.append((arg, blend(equal(adjoint, ZERO), ZERO, term) if gated and partial.risky else term))
    return terms
