"""Exact samplers as graphs, one for each turn of their loops, so that every target shares them.

A sampler reads its parameters from ``first`` and ``second``, and leaves its draw in ``result``. Small counts
come from a search of the distribution function, and large ones from transformed rejection (Hörmann 1993).
Gamma draws follow Marsaglia and Tsang (2000).
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from torchsysid.compiler.elementwise import exp, floor, log, log1p, sqrt
from torchsysid.compiler.graph import ONE, ZERO, Node, blend, indicator, var
from torchsysid.compiler.vectormath import polynomial

#: The mean from which rejection takes over. It needs 10 or more, and ``_stirling`` is exact enough from here.
LARGE = 25
#: Terms that one turn of the search adds.
TERMS = 8

#: The workspace of the samplers.
ENTRIES = 14
FIRST, SECOND, RESULT, SEARCHING, REJECTING, REST, TERM, INDEX, TRIALS, USED, RATIO, Z, V, W = (
    var("sampler", k) for k in range(ENTRIES)
)

Updates = dict[Node, Node]


class Turn(NamedTuple):
    """Updates that are made once, or else for as long as the variable ``pending`` is positive in any lane.

    Before each turn ``Z`` gets fresh normal noise if ``normals`` is 1, and ``V`` and ``W`` uniform noise.
    """

    updates: Callable[[], Updates]
    pending: Node | None
    normals: int
    uniforms: int


def _begin_count(mean: Node, none: Node, trials: Node, used: Node, ratio: Node) -> Updates:
    """The search's terms start at ``none`` and grow by ``ratio * (trials - used * k) / (k + 1)``."""
    small = mean < LARGE
    rest = blend(small, V - none, -1)
    return {
        REST: rest,
        TERM: blend(small, none, 0),
        SEARCHING: indicator(rest > 0),
        REJECTING: indicator(~small),
        TRIALS: trials,
        USED: used,
        RATIO: ratio,
        INDEX: ZERO,
        RESULT: ZERO,
    }


def _begin_poisson() -> Updates:
    return _begin_count(FIRST, exp(-FIRST), ONE, ZERO, FIRST)


def _begin_binomial() -> Updates:
    return _begin_count(FIRST * SECOND, exp(FIRST * log1p(-SECOND)), FIRST, ONE, SECOND / (1 - SECOND))


def _search() -> Updates:
    rest, term, result = REST, TERM, RESULT
    for k in range(TERMS):
        term = term * (RATIO * (TRIALS - USED * (INDEX + k)) / (INDEX + (k + 1)))
        onward = (rest > 0) & (term > 1e-18)  # rounding can leave a rest that no term would use up
        rest, result = rest - term, result + indicator(onward)
    searching = indicator(onward & (rest > 0))
    return {SEARCHING: searching, RESULT: result, REST: rest, TERM: term, INDEX: INDEX + TERMS}


def _stirling(k: Node) -> Node:
    """log k! less (k + 1/2) log(k + 1) - (k + 1) + log(2 pi) / 2."""
    inverse = 1 / (k + 1)
    return inverse * polynomial(inverse * inverse, (1 / 12, -1 / 360, 1 / 1260))


def _candidate(a: Node, b: Node, centre: Node) -> tuple[Node, Node]:
    """A count from the hat function, and a uniform height below the hat, up to a factor."""
    u = V - 0.5
    inverse = 1 / (0.5 - abs(u))
    return floor((2 * a * inverse + b) * u + centre), W / (a * inverse * inverse + b)


def _settle(value: Node, accepted: Node) -> Updates:
    waiting = REJECTING > 0
    return {RESULT: blend(waiting & accepted, value, RESULT), REJECTING: indicator(waiting & ~accepted)}


def _try_poisson() -> Updates:
    root = sqrt(FIRST)
    b = 0.931 + 2.53 * root
    k, height = _candidate(0.02483 * b - 0.059, b, FIRST + 0.43)
    excess = k + 1 - FIRST
    # Written so that nothing large cancels: the log of the probability, times sqrt(2 pi mean).
    level = excess - (k + 0.5) * log1p(excess / FIRST) - _stirling(k)
    height = height * (1.1239 + 1.1328 / (b - 3.4)) * (math.sqrt(2 * math.pi) * root)
    return _settle(k, (k >= 0) & (log(height) <= level))


def _try_binomial() -> Updates:
    n, p = FIRST, SECOND
    spread, mode = sqrt(n * p * (1 - p)), floor((n + 1) * p)
    b = 1.15 + 2.53 * spread
    k, height = _candidate(0.0248 * b + 0.01 * p - 0.0873, b, n * p + 0.5)
    level = (  # the log of the probability over that of the mode
        (mode + 0.5) * log1p((mode - k) / (k + 1))
        + (n - mode + 0.5) * log1p((k - mode) / (n - k + 1))
        + (k - mode) * log(RATIO * (n - k + 1) / (k + 1))
        + (_stirling(mode) + _stirling(n - mode) - _stirling(k) - _stirling(n - k))
    )
    return _settle(k, (k >= 0) & (k <= n) & (log(height * (2.83 + 5.1 / b) * spread) <= level))


def _begin_gamma() -> Updates:
    # A shape below 1 is raised by 1, and the draw is scaled back by a uniform power.
    return {RATIO: blend(FIRST < 1, exp(log(V) / FIRST), 1), REJECTING: ONE}


def _try_gamma() -> Updates:
    d = FIRST + blend(FIRST < 1, 2 / 3, -1 / 3)
    step = Z / sqrt(9 * d)
    growth = step * (3 + step * (3 + step))  # (1 + step)**3 - 1
    value = d * RATIO * ((1 + step) * (1 + step) * (1 + step))
    tiny = 2.2250738585072014e-308
    accepted = (step > -1) & (log(V) < 0.5 * Z * Z + d * (3 * log1p(step) - growth))
    return _settle(blend(value > tiny, value, tiny), accepted)


_SEARCH = Turn(_search, SEARCHING, 0, 0)
SAMPLERS: dict[str, tuple[Turn, ...]] = {
    "poisson": (Turn(_begin_poisson, None, 0, 1), _SEARCH, Turn(_try_poisson, REJECTING, 0, 2)),
    "binomial": (Turn(_begin_binomial, None, 0, 1), _SEARCH, Turn(_try_binomial, REJECTING, 0, 2)),
    "gamma": (Turn(_begin_gamma, None, 0, 1), Turn(_try_gamma, REJECTING, 1, 1)),
}


def normal_pair(v: Node, w: Node) -> tuple[Node, Node]:
    """Two independent normal numbers from two uniform ones (Box and Muller).

    The angle is doubled twice from a quarter turn, where short series give its sine and cosine.
    """
    angle = (w - 0.5) * (math.pi / 2)
    square = angle * angle
    sine = angle * polynomial(square, [(-1) ** n / math.factorial(2 * n + 1) for n in range(8)])
    cosine = polynomial(square, [(-1) ** n / math.factorial(2 * n) for n in range(8)])
    sine, cosine = 2 * sine * cosine, 1 - 2 * sine * sine
    radius = sqrt(-2 * log(v))
    return radius * (2 * sine * cosine), radius * (1 - 2 * sine * sine)
