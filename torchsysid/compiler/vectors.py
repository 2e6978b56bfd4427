"""Teach Numba lanes and masks as LLVM vectors: their types, their operators, and how to add a word."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.core.typing.templates import AbstractTemplate, infer_global, signature
from numba.extending import intrinsic, lower_builtin, models, register_model

from torchsysid.compiler.native import WIDTH

I32, I64 = ir.IntType(32), ir.IntType(64)


class _Vector(types.Type):
    element: ir.Type

    def __init__(self, width: int) -> None:
        super().__init__(f"torchsysid{type(self).__name__}{width}")
        self.width, self.llvm = width, ir.VectorType(self.element, width)


class LanesType(_Vector):
    element = ir.DoubleType()


class MaskType(_Vector):
    element = ir.IntType(1)


@register_model(LanesType)
@register_model(MaskType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: _Vector) -> None:
        super().__init__(manager, vector, vector.llvm)


LANES, MASK = LanesType(WIDTH), MaskType(WIDTH)


def splat(builder: Any, scalar: Any, width: int = WIDTH) -> Any:
    """An LLVM scalar in every lane."""
    empty = ir.Constant(ir.VectorType(scalar.type, width), ir.Undefined)
    first = builder.insert_element(empty, scalar, I32(0))
    return builder.shuffle_vector(first, empty, ir.Constant(ir.VectorType(I32, width), None))


def llvm_call(builder: Any, name: str, result: ir.Type, *args: Any) -> Any:
    """Call an LLVM intrinsic."""
    kind = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}"), args)


def _width(kinds: Sequence[types.Type]) -> int:
    """That of the first vector, or array of vectors, among these."""
    vectors = (getattr(kind, "dtype", kind) for kind in kinds)
    return next((vector.width for vector in vectors if isinstance(vector, _Vector)), WIDTH)


def widened(context: Any, builder: Any, value: Any, kind: types.Type, width: int) -> Any:
    if isinstance(kind, _Vector):
        return value
    return splat(builder, context.cast(builder, value, kind, types.float64), width)


def _overload(function: Any, operand: type, result: type, emit: Callable[..., Any], count: int = 2) -> None:
    """Give an operator its meaning on vectors. A plain number beside lanes is spread over them."""
    allowed = (operand, types.Integer, types.Float) if operand is LanesType else operand

    @infer_global(function)
    class Typing(AbstractTemplate):
        def generic(self, args: Sequence[types.Type], kwargs: Any) -> Any:
            if any(isinstance(arg, operand) for arg in args) and all(
                isinstance(arg, allowed) for arg in args
            ):
                taken = (arg if isinstance(arg, operand) else types.float64 for arg in args)
                return signature(result(_width(args)), *taken)
            return None

    def lower(context: Any, builder: Any, sig: Any, args: Any) -> Any:
        pairs = zip(args, sig.args, strict=True)
        return emit(builder, *(widened(context, builder, *pair, _width(sig.args)) for pair in pairs))

    lower_builtin(function, *[operand] * count)(lower)
    if count == 2 and operand is LanesType:
        lower_builtin(function, LanesType, types.float64)(lower)
        lower_builtin(function, types.float64, LanesType)(lower)


def _register_operators() -> None:
    def arithmetic(instruction: str) -> Callable[..., Any]:
        return lambda builder, a, b: getattr(builder, instruction)(a, b, flags=("contract",))

    def comparison(symbol: str) -> Callable[..., Any]:
        return lambda builder, a, b: builder.fcmp_ordered(symbol, a, b)

    for name, instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
        for prefix in ("", "i"):
            _overload(getattr(operator, prefix + name), LanesType, LanesType, arithmetic(instruction))
    for name, symbol in {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "=="}.items():
        _overload(getattr(operator, name), LanesType, MaskType, comparison(symbol))
    for function in (operator.and_, operator.iand):
        _overload(function, MaskType, MaskType, lambda builder, a, b: builder.and_(a, b))
    for function in (operator.or_, operator.ior):
        _overload(function, MaskType, MaskType, lambda builder, a, b: builder.or_(a, b))
    _overload(operator.neg, LanesType, LanesType, lambda builder, a: builder.fneg(a), 1)
    _overload(
        abs,
        LanesType,
        LanesType,
        lambda builder, a: llvm_call(builder, f"fabs.v{a.type.count}f64", a.type, a),
        1,
    )


_register_operators()


def word(result: types.Type, kinds: str, emit: Callable[..., Any]) -> Any:
    """A kernel word from ``emit(builder, *arguments)``. In ``kinds``, ``v`` spreads an argument over lanes.

    A result of ``LANES`` or ``MASK`` takes the width of the arguments.
    """

    def typing(context: Any, *args: Any) -> Any:
        width = _width(args)

        def codegen(context: Any, builder: Any, sig: Any, values: Any) -> Any:
            triples = zip(cgutils.unpack_tuple(builder, values[0]), sig.args[0], kinds, strict=True)
            made = emit(
                builder, *(widened(context, builder, v, t, width) if k == "v" else v for v, t, k in triples)
            )
            return context.get_dummy_value() if made is None else made

        returned = type(result)(width) if isinstance(result, _Vector) else result
        return returned(types.StarArgTuple.from_types([types.unliteral(arg) for arg in args])), codegen

    return intrinsic(typing)
