"""Elementary functions built from arithmetic alone, because the C library's do not vectorise.

Each reduces its argument to a short interval and sums a Taylor series there, to a few units in the last
place. ``power`` and ``lgamma`` lose a little more, in proportion to the logarithms that they take.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from torchsysid.compiler.graph import Node, apply, blend, const, equal

# Each constant as a sum of floats, for a reduction that stays exact far from zero.
_LN2 = (0.6931471805599453, 2.3190468138462996e-17)
_PI = (3.141592653589793, 1.2246467991473532e-16, -2.9947698097183397e-33)
_INTEGERS = 2.0**52  # from here on, the low bits of a float hold an integer


def polynomial(x: Node, coefficients: Sequence[float | Node]) -> Node:
    """The sum of ``coefficients[k] * x**k``, in Estrin's order, whose chain of dependence is short."""
    terms = [const(c) for c in coefficients]
    while len(terms) > 1:
        pairs = [terms[k] + terms[k + 1] * x for k in range(0, len(terms) - 1, 2)]
        terms, x = pairs + terms[2 * len(pairs) :], x * x
    return terms[0]


def _reduce(x: Node, multiple: Node, period: Sequence[float]) -> Node:
    for part in period:
        x = apply("fma", multiple, -part, x)
    return x


def _clip(x: Node, low: float, high: float) -> Node:
    x = blend(x < low, low, x)
    return blend(x > high, high, x)


def _two_to(k: Node) -> Node:
    return apply("shift_up", k + (_INTEGERS + 1023))


def _exp_parts(x: Node) -> tuple[Node, Node]:
    """k and q with exp(x) = 2**k (1 + q)."""
    k = apply("round", x * (1 / _LN2[0]))
    r = _reduce(x, k, _LN2)
    return k, r + (r * r) * polynomial(r, [1 / math.factorial(n) for n in range(2, 14)])


def exp(x: Node) -> Node:
    k, q = _exp_parts(_clip(x, -746, 710))
    half = apply("floor", 0.5 * k)  # two factors reach the subnormals and infinity
    return (q + 1) * _two_to(half) * _two_to(k - half)


def expm1(x: Node) -> Node:
    k, q = _exp_parts(_clip(x, -40, 710))
    half = _two_to(k - 1)
    return 2 * (half * q + (half - 0.5))


def tanh(x: Node) -> Node:
    k, q = _exp_parts(2 * _clip(x, -20, 20))
    grown = _two_to(k) * q + (_two_to(k) - 1)
    return grown / (grown + 2)


def log(x: Node) -> Node:
    tiny = x < 1e-300
    normal = blend(tiny, x * 2.0**200, x)
    m = apply("mantissa", normal)
    high = m > math.sqrt(2)
    k = apply("biased_exponent", normal) - blend(tiny, _INTEGERS + 1223, _INTEGERS + 1023) + blend(high, 1, 0)
    m = blend(high, 0.5 * m, m)
    s = (m - 1) / (m + 1)
    value = k * _LN2[0] + s * polynomial(s * s, [2 / (2 * n + 1) for n in range(11)])
    edge = blend(equal(x, 0), -math.inf, blend(x > 0, x, math.nan))
    return blend((x > 0) & (x < math.inf), value, edge)


def log1p(x: Node) -> Node:
    u = 1 + x
    return log(u) + blend((u > 0) & (u < math.inf), (x - (u - 1)) / u, 0)


def _is_whole(x: Node) -> Node:
    return equal(apply("floor", x), x)


def power(x: Node, y: Node) -> Node:
    size = exp(y * log(abs(x)))
    negative = blend(_is_whole(y), blend(_is_whole(0.5 * y), size, -size), math.nan)
    return blend(equal(y, 0) | equal(x, 1), 1, blend(x < 0, negative, size))


def _sine(x: Node, turns: Node, even: Node) -> Node:
    r = _clip(_reduce(x, turns, _PI), -2, 2)
    r = blend(even, r, -r)
    series = polynomial(r * r, [(-1) ** n / math.factorial(2 * n + 1) for n in range(1, 11)])
    return r + r * (r * r) * series


def sin(x: Node) -> Node:
    k = apply("round", x * (1 / math.pi))
    return _sine(x, k, _is_whole(0.5 * k))


def cos(x: Node) -> Node:
    k = apply("round", x * (1 / math.pi) + 0.5)
    return _sine(x, k - 0.5, _is_whole(0.5 * k))


def lgamma(x: Node) -> Node:
    z = blend(x > 0, x, 1 - x)
    near = z < 8
    far = blend(near, z + 8, z)
    low = z * (z + 7)
    shift = blend(near, (low * (low + 6)) * ((low + 10) * (low + 12)), 1)  # z (z + 1) ... (z + 7)
    inverse = 1 / far
    series = polynomial(
        inverse * inverse, (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360, 1 / 156)
    )
    stirling = (far - 0.5) * log(far) - far + 0.5 * math.log(2 * math.pi) + inverse * series
    reflection = math.pi / abs(sin(math.pi * (x - apply("round", x))))
    rest = log(blend(x > 0, shift, shift * reflection))
    return blend(equal(abs(x), math.inf), math.inf, blend(x > 0, stirling - rest, rest - stirling))
