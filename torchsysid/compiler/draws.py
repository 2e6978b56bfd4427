"""Torch's random operators as nodes.

Normal and uniform noise are variables, of the arrays ``"normal"`` and ``"uniform"``. The other laws need a
loop, so they stay nodes of the operations ``SAMPLED``, which no routine can hold: the caller cuts the graph
there. Their last argument only tells two draws with equal parameters apart.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torchsysid.compiler.elementwise import Rule
from torchsysid.compiler.graph import Node, apply, blend

SAMPLED = ("poisson", "binomial", "gamma")


def _binomial(fresh: Callable[[str], Node], count: Node, p: Node, *_: Any) -> Node:
    rarer = apply("binomial", count, blend(p > 0.5, 1 - p, p), fresh("draw"))
    return blend(p > 0.5, count - rarer, rarer)


#: (a function that makes a fresh variable of the named array, *operands) -> node. A rule is applied to each
#: entry of the result, and named as in ``elementwise``.
DRAWS: dict[str, Rule] = {
    "randn": lambda fresh, *_: fresh("normal"),
    "rand": lambda fresh, *_: fresh("uniform"),
    "poisson": lambda fresh, rate, *_: apply("poisson", rate, fresh("draw")),
    "binomial": _binomial,
    "_standard_gamma": lambda fresh, shape, *_: apply("gamma", shape, fresh("draw")),
}
