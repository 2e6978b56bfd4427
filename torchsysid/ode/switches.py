"""Find where a derivative's graph switches: at times that can be foreseen, and at levels that cannot."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import reduce

from torchsysid.compiler.derivatives import derivative
from torchsysid.compiler.graph import ZERO, Node, apply, blend, const, equal, ordered, sources, var

_BENDS = frozenset(("exp", "expm1", "tanh", "atan", "erf", "erfc", "pow"))
#: A solver stops this share of its time after a centre, since a rate such as x / (exp(x) - 1) is 0 / 0 on it.
OFF_CENTRE = 1e-6


def _edges(node: Node) -> list[Node]:
    """Expressions whose zeros are the points at which ``node`` jumps or has a kink."""
    if node.op in ("lt", "le", "min", "max"):
        return [node.args[0] - node.args[1]]
    if node.op == "abs":
        return [node.args[0]]
    if node.op in ("floor", "round"):
        below = node if node.op == "floor" else node - 0.5
        return [node.args[0] - below, node.args[0] - (below + 1)]
    return []


def _centres(names: Mapping[Node, frozenset[str]]) -> list[Node]:
    """Expressions such as ``t - c``, around whose zeros a smooth pulse or step may be arbitrarily narrow."""
    centres = []
    for node in names:
        timed = [arg for arg in node.args if "origin" in names[arg] and "x" not in names[arg]]
        if node.op in _BENDS or (node.op == "mul" and len(timed) == 2):
            for arg in timed:
                slope = derivative(arg, var("t"))
                if derivative(slope, var("t")) is ZERO:
                    centres.append(arg - slope * (OFF_CENTRE * var("t")))
    return centres


def time_ahead(rates: Sequence[Node]) -> Node:
    """How far from the time ``t`` the next switch or centre that depends on no state may lie, or infinity.

    It is exact where the switching expression is linear in time, and otherwise cautious: the solver stops
    there and asks again.
    """
    edges = [edge for node in ordered(rates) for edge in _edges(node)] + _centres(sources(rates))
    names = sources(edges)
    timed = dict.fromkeys(edge for edge in edges if "t" in names[edge] and "x" not in names[edge])
    return reduce(_sooner, map(_until_zero, timed), const(math.inf))


def _sooner(a: Node, b: Node) -> Node:
    return blend(b < a, b, a)


def _until_zero(edge: Node) -> Node:
    slope = derivative(edge, var("t"))
    second = derivative(slope, var("t"))
    leaving = blend(edge < 0, -slope, slope)
    if second is ZERO:
        closing = -leaving
    else:
        # The worst parabola. The third derivative stands in for the second at an inflection.
        bend = apply("max", abs(second), apply("sqrt", abs(slope * derivative(second, var("t")))))
        root = apply("sqrt", slope * slope + 2 * bend * abs(edge))
        closing = blend(leaving > 0, bend * abs(edge) / (root + leaving), 0.5 * (root - leaving))
    return blend((closing > 0) & ~equal(edge, 0), abs(edge) / closing, math.inf)


def has_level_switch(rates: Sequence[Node]) -> bool:
    """Whether something may happen only in a band of a state, which a long step could cross unseen."""
    names = sources(rates)
    return bool(moving_steps(rates, set())) or any(node.op == "abs" and "x" in names[node] for node in names)


def has_moving_jump(rates: Sequence[Node]) -> bool:
    """Whether the derivative can jump at a moment that depends on the parameters.

    Sensitivity equations miss such a jump, so gradients must then come from differences.
    """
    return bool(moving_steps(rates, {"p"}))


def moving_steps(rates: Sequence[Node], parameters: set[str]) -> list[Node]:
    """The comparisons and roundings behind such jumps, for parameters in the arrays of these names."""
    names = sources(rates)
    steps = [node for node in names if node.op in ("floor", "round")]
    conditions = ordered(node.args[0] for node in names if node.op == "select")
    steps += [node for node in conditions if node.op in ("lt", "le")]
    return [node for node in steps if "x" in names[node] or ("t" in names[node] and parameters & names[node])]


def count_kinks(rates: Sequence[Node]) -> int:
    """How many operations switch at a level of the state. Sensitivities jump there."""
    names = sources(rates)
    return sum(node.op in ("lt", "le", "min", "max", "abs") and "x" in names[node] for node in names)
