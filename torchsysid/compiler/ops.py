"""The primitive operations: for each its Python code, its LLVM code and its partial derivatives."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from torchsysid.compiler import vectormath
from torchsysid.compiler.graph import Node, Operand, apply, blend, equal


class Op(NamedTuple):
    """One primitive.

    Attributes:
        python: an expression on scalars ``{0}``, ``{1}``, ... for CUDA and its simulator.
        native: for the CPU, either LLVM instructions on vectors of type ``{v}`` (``{m}`` for masks, ``{i}``
            for integers, ``{r}`` for the result), or a function that builds it from other primitives, or
            None to call the C library's function of the same name on each lane.
        partials: (the node, its arguments) -> the derivative for each argument. None if there are none.
    """

    python: str
    native: str | Callable[..., Node] | None
    partials: Callable[..., Sequence[Operand]] | None = None


def _call(name: str, count: int = 1) -> str:
    return f"{{r}} = call {{v}} @llvm.{name}.{{suffix}}({', '.join(f'{{v}} {{{k}}}' for k in range(count))})"


def _digamma(x: Node) -> Node:
    shifted = blend(x > 0, x, 1 - x)
    far = shifted + 8
    series = vectormath.polynomial(
        1 / (far * far), (0, 1 / 12, -1 / 120, 1 / 252, -1 / 240, 1 / 132, -691 / 32760)
    )
    value = apply("log", far) - 0.5 / far - series - sum(1 / (shifted + k) for k in range(8))
    return blend(x > 0, value, value - math.pi * apply("cos", math.pi * x) / apply("sin", math.pi * x))


def _pow_partials(y: Node, a: Node, b: Node) -> tuple[Node, Node]:
    at_zero = blend(equal(b, 1), 1, 0)
    return blend(equal(a, 0), at_zero, b * y / a), blend(a > 0, y * apply("log", a), 0)


def _gaussian(a: Node) -> Node:
    return 2 / math.sqrt(math.pi) * apply("exp", -(a * a))


_CHOICE = Op("{1} if {0} else {2}", "{r} = select {m} {0}, {v} {1}, {v} {2}")

# Where a slope is infinite at the edge of a domain (sqrt and pow at 0), it is taken as 0: a state that
# rests there has no sensitivity either, and their product must not become NaN.
OPS: dict[str, Op] = {
    "add": Op("{0} + {1}", "{r} = fadd contract {v} {0}, {1}", lambda y, a, b: (1, 1)),
    "sub": Op("{0} - {1}", "{r} = fsub contract {v} {0}, {1}", lambda y, a, b: (1, -1)),
    "mul": Op("{0} * {1}", "{r} = fmul contract {v} {0}, {1}", lambda y, a, b: (b, a)),
    "div": Op("{0} / {1}", "{r} = fdiv {v} {0}, {1}", lambda y, a, b: (1 / b, -y * (1 / b))),
    "neg": Op("-{0}", "{r} = fneg {v} {0}", lambda y, a: (-1,)),
    "abs": Op("abs({0})", _call("fabs"), lambda y, a: (blend(a > 0, 1, blend(a < 0, -1, 0)),)),
    "sqrt": Op("math.sqrt({0})", _call("sqrt"), lambda y, a: (blend(equal(y, 0), 0, 0.5 / y),)),
    "floor": Op("floor({0})", _call("floor")),
    "round": Op("rint({0})", _call("rint")),
    "min": Op("{0} if {0} <= {1} or {0} != {0} else {1}", lambda a, b: blend((a <= b) | ~equal(a, a), a, b)),
    "max": Op("{0} if {0} >= {1} or {0} != {0} else {1}", lambda a, b: blend((a >= b) | ~equal(a, a), a, b)),
    "select": _CHOICE,
    "blend": _CHOICE,
    "lt": Op("{0} < {1}", "{r} = fcmp olt {v} {0}, {1}"),
    "le": Op("{0} <= {1}", "{r} = fcmp ole {v} {0}, {1}"),
    "eq": Op("{0} == {1}", "{r} = fcmp oeq {v} {0}, {1}"),
    "and": Op("{0} & {1}", "{r} = and {m} {0}, {1}"),
    "or": Op("{0} | {1}", "{r} = or {m} {0}, {1}"),
    "not": Op("not {0}", "{r} = icmp eq {m} {0}, zeroinitializer"),
    "true": Op("True", "{r} = icmp eq {m} zeroinitializer, zeroinitializer"),
    "false": Op("False", "{r} = icmp ne {m} zeroinitializer, zeroinitializer"),
    "exp": Op("math.exp({0})", vectormath.exp, lambda y, a: (y,)),
    "expm1": Op("math.expm1({0})", vectormath.expm1, lambda y, a: (y + 1,)),
    "log": Op("math.log({0})", vectormath.log, lambda y, a: (1 / a,)),
    "log1p": Op("math.log1p({0})", vectormath.log1p, lambda y, a: (1 / (1 + a),)),
    "pow": Op("math.pow({0}, {1})", vectormath.power, _pow_partials),
    "sin": Op("math.sin({0})", vectormath.sin, lambda y, a: (apply("cos", a),)),
    "cos": Op("math.cos({0})", vectormath.cos, lambda y, a: (-apply("sin", a),)),
    "tanh": Op("math.tanh({0})", vectormath.tanh, lambda y, a: (1 - y * y,)),
    "lgamma": Op("math.lgamma({0})", vectormath.lgamma, lambda y, a: (_digamma(a),)),
    "asin": Op("math.asin({0})", None, lambda y, a: (1 / apply("sqrt", 1 - a * a),)),
    "acos": Op("math.acos({0})", None, lambda y, a: (-1 / apply("sqrt", 1 - a * a),)),
    "atan": Op("math.atan({0})", None, lambda y, a: (1 / (1 + a * a),)),
    "atan2": Op("math.atan2({0}, {1})", None, lambda y, a, b: (b / (a * a + b * b), -a / (a * a + b * b))),
    "asinh": Op("math.asinh({0})", None, lambda y, a: (1 / apply("sqrt", a * a + 1),)),
    "acosh": Op("math.acosh({0})", None, lambda y, a: (1 / apply("sqrt", a * a - 1),)),
    "erf": Op("math.erf({0})", None, lambda y, a: (_gaussian(a),)),
    "erfc": Op("math.erfc({0})", None, lambda y, a: (-_gaussian(a),)),
    # These four appear only inside the functions of vectormath.
    "fma": Op("", _call("fma", 3)),
    "shift_up": Op(
        "",
        "{r}.a = bitcast {v} {0} to {i}\n{r}.b = shl {i} {r}.a, splat (i64 52)\n{r} = bitcast {i} {r}.b to {v}",
    ),
    "biased_exponent": Op(
        "",
        "{r}.a = bitcast {v} {0} to {i}\n{r}.b = lshr {i} {r}.a, splat (i64 52)\n"
        "{r}.c = or {i} {r}.b, splat (i64 4841369599423283200)\n{r} = bitcast {i} {r}.c to {v}",
    ),
    "mantissa": Op(
        "",
        "{r}.a = bitcast {v} {0} to {i}\n{r}.b = and {i} {r}.a, splat (i64 4503599627370495)\n"
        "{r}.c = or {i} {r}.b, splat (i64 4607182418800017408)\n{r} = bitcast {i} {r}.c to {v}",
    ),
}
