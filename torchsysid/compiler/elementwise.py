"""Torch's elementwise operations, each as a function of scalar nodes.

A rule is named like its ATen operator (``name`` or ``name.overload``, without the underscore of an
in-place form) and takes the operator's arguments in the order of its schema.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from torchsysid.compiler.graph import ONE, ZERO, Node, apply, blend, const, equal, indicator, select, truth

Rule = Callable[..., Any]
exp, log, log1p, sqrt, floor = (partial(apply, op) for op in ("exp", "log", "log1p", "sqrt", "floor"))
minimum, maximum = partial(apply, "min"), partial(apply, "max")


def trunc(x: Node) -> Node:
    return blend(x < 0, -floor(-x), floor(x))


def power(x: Node, exponent: Node) -> Node:
    """Whole and half exponents that are written into the code become products."""
    if exponent.op != "const" or (2 * exponent.value) % 1:
        return apply("pow", x, exponent)
    n = exponent.value
    if n < 0:
        return 1 / power(x, const(-n))
    if n % 1:
        return sqrt(x) * power(x, const(n - 0.5))
    if n < 2:
        return x if n else ONE
    half = power(x, const(n // 2))
    return half * half * x if n % 2 else half * half


def _divide(a: Node, b: Node, rounding: str | None = None) -> Node:
    return a / b if rounding is None else floor(a / b) if rounding == "floor" else trunc(a / b)


def _clamp(x: Node, low: Node | None = None, high: Node | None = None) -> Node:
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


def _sigmoid(x: Node) -> Node:
    small = exp(blend(x < 0, x, -x))
    return blend(x < 0, small, 1) / (1 + small)


def _softplus(x: Node) -> Node:
    return blend(x < 0, 0, x) + log1p(exp(blend(x < 0, x, -x)))


def _gelu(x: Node, approximate: str) -> Node:
    if approximate == "tanh":
        return 0.5 * x * (1 + apply("tanh", math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    return 0.5 * x * apply("erfc", x * -math.sqrt(0.5))


def _elu(x: Node, alpha: Node, scale: Node = ONE, inner: Node = ONE) -> Node:
    return scale * blend(x > 0, x, alpha * apply("expm1", inner * x))


def _nan_to_num(x: Node, nan: Node | None, high: Node | None, low: Node | None) -> Node:
    largest = 1.7976931348623157e308
    x = blend(equal(x, x), x, ZERO if nan is None else nan)
    x = blend(equal(x, math.inf), largest if high is None else high, x)
    return blend(equal(x, -math.inf), -largest if low is None else low, x)


def _logit(x: Node, eps: Node | None) -> Node:
    x = x if eps is None else _clamp(x, eps, 1 - eps)
    return log(x / (1 - x))


def _times_log(a: Node, logarithm: Node, b: Node) -> Node:
    return blend(equal(a, 0) & equal(b, b), 0, a * logarithm)


def _logaddexp(a: Node, b: Node) -> Node:
    return blend(
        equal(a, b) & equal(abs(a), math.inf), a, blend(a < b, b + _softplus(a - b), a + _softplus(b - a))
    )


def _isclose(a: Node, b: Node, rtol: Node, atol: Node, *_: Any) -> Node:
    return indicator(equal(a, b) | (abs(a - b) <= atol + rtol * abs(b)))


_DIRECT = (
    "abs neg sqrt floor exp expm1 log log1p sin cos tanh lgamma asin acos atan atan2 asinh acosh erf erfc"
)

ELEMENTWISE: dict[str, Rule] = {
    **{name: partial(apply, name) for name in _DIRECT.split()},
    "add": lambda a, b, alpha: a + alpha * b,
    "sub": lambda a, b, alpha: a - alpha * b,
    "rsub": lambda a, b, alpha: b - alpha * a,
    "mul": lambda a, b: a * b,
    "div": _divide,
    "floor_divide": lambda a, b: floor(a / b),
    "remainder": lambda a, b: a - floor(a / b) * b,
    "fmod": lambda a, b: a - trunc(a / b) * b,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / sqrt(x),
    "pow": power,
    "addcmul": lambda x, a, b, value: x + value * a * b,
    "addcdiv": lambda x, a, b, value: x + value * a / b,
    "lerp": lambda a, b, weight: a + weight * (b - a),
    "hypot": lambda a, b: sqrt(a * a + b * b),
    "exp2": lambda x: exp(x * math.log(2)),
    "log2": lambda x: log(x) / math.log(2),
    "log10": lambda x: log(x) / math.log(10),
    "logit": _logit,
    "logaddexp": _logaddexp,
    "xlogy": lambda a, b: _times_log(a, log(b), b),
    "special_xlog1py": lambda a, b: _times_log(a, log1p(b), b),
    "tan": lambda x: apply("sin", x) / apply("cos", x),
    "sinh": lambda x: 0.5 * (apply("expm1", x) - apply("expm1", -x)),
    "cosh": lambda x: 0.5 * (exp(x) + exp(-x)),
    "atanh": lambda x: 0.5 * (log1p(x) - log1p(-x)),
    "sinc": lambda x: blend(equal(x, 0), 1, apply("sin", math.pi * x) / (math.pi * x)),
    "deg2rad": lambda x: x * (math.pi / 180),
    "rad2deg": lambda x: x * (180 / math.pi),
    # Steps and kinks.
    "round.default": partial(apply, "round"),
    "ceil": lambda x: -floor(-x),
    "trunc": trunc,
    "frac": lambda x: x - trunc(x),
    **dict.fromkeys(("sign", "sgn"), lambda x: select(x > 0, 1, select(x < 0, -1, 0))),
    "copysign": lambda a, b: select(b < 0, -abs(a), abs(a)),
    "heaviside": lambda x, at_zero: select(x > 0, 1, select(x < 0, 0, at_zero)),
    "where": lambda condition, a, b: select(truth(condition), a, b),
    "masked_fill": lambda x, mask, value: select(truth(mask), value, x),
    "minimum": minimum,
    "maximum": maximum,
    "fmin": lambda a, b: blend(equal(a, a), blend(equal(b, b), minimum(a, b), a), b),
    "fmax": lambda a, b: blend(equal(a, a), blend(equal(b, b), maximum(a, b), a), b),
    "clamp": _clamp,
    "clamp_min": maximum,
    "clamp_max": minimum,
    "nan_to_num": _nan_to_num,
    # Activations.
    "relu": lambda x: blend(x <= 0, 0, x),
    "hardtanh": _clamp,
    "leaky_relu": lambda x, slope: blend(x > 0, x, slope * x),
    "elu": _elu,
    "celu": lambda x, alpha: _elu(x, alpha, ONE, 1 / alpha),
    "gelu": _gelu,
    "sigmoid": _sigmoid,
    "silu": lambda x: x * _sigmoid(x),
    "mish": lambda x: x * apply("tanh", _softplus(x)),
    "softplus": lambda x, beta, limit: blend(x * beta > limit, x, _softplus(x * beta) / beta),
    "log_sigmoid_forward": lambda x: -_softplus(-x),
    "tanh_backward": lambda g, y: g * (1 - y * y),
    "sigmoid_backward": lambda g, y: g * y * (1 - y),
    # Truth values are the numbers 0 and 1.
    "lt": lambda a, b: indicator(a < b),
    "le": lambda a, b: indicator(a <= b),
    "gt": lambda a, b: indicator(a > b),
    "ge": lambda a, b: indicator(a >= b),
    "eq": lambda a, b: indicator(equal(a, b)),
    "ne": lambda a, b: indicator(~equal(a, b)),
    "isclose": _isclose,
    "isnan": lambda x: indicator(~equal(x, x)),
    "isinf": lambda x: indicator(equal(abs(x), math.inf)),
    "logical_and": lambda a, b: indicator(truth(a) & truth(b)),
    "logical_or": lambda a, b: indicator(truth(a) | truth(b)),
    "logical_xor": lambda a, b: indicator((truth(a) & ~truth(b)) | (truth(b) & ~truth(a))),
    "logical_not": lambda x: indicator(~truth(x)),
    # Copies. The lowering converts to the dtype of the result.
    "clone": lambda x, *_: x,
    "_to_copy": lambda x, *_: x,
    "copy": lambda old, new, *_: new,
    "fill": lambda old, new: new,
    "zero": lambda old: ZERO,
}

#: On truth values these are the logical operations. On integers they are not compiled.
BITWISE = {f"bitwise_{name}": f"logical_{name}" for name in ("and", "or", "xor", "not")}
