"""The CPU target: Numba compiles a kernel with lanes as LLVM vectors, so it is SIMD by construction."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.typing.templates import AbstractTemplate, infer_global, signature
from numba.extending import intrinsic, lower_builtin, models, register_model

from torchsysid.compiler.lanes import retarget
from torchsysid.compiler.native import WIDTH


class _Vector(types.Type):
    def __init__(self, name: str, element: ir.Type) -> None:
        super().__init__(f"torchsysid.{name}")
        self.llvm = ir.VectorType(element, WIDTH)


@register_model(_Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: _Vector) -> None:
        super().__init__(manager, vector, vector.llvm)


LANES, MASK = _Vector("Lanes", ir.DoubleType()), _Vector("Mask", ir.IntType(1))
INTEGERS = ir.VectorType(ir.IntType(64), WIDTH)
_ARGUMENT_TYPES = {
    "int": types.int64,
    "float": types.float64,
    "ints": types.CPointer(types.int64),
    "floats": types.CPointer(types.float64),
    "lanes": types.CPointer(LANES),
}
_I32 = ir.IntType(32)


def splat(builder: Any, scalar: Any) -> Any:
    """An LLVM scalar in every lane."""
    empty = ir.Constant(ir.VectorType(scalar.type, WIDTH), ir.Undefined)
    first = builder.insert_element(empty, scalar, _I32(0))
    return builder.shuffle_vector(first, empty, ir.Constant(ir.VectorType(_I32, WIDTH), None))


def llvm_call(builder: Any, name: str, result: ir.Type, *args: Any) -> Any:
    """Call an LLVM intrinsic."""
    kind = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}"), args)


def _widened(context: Any, builder: Any, value: Any, kind: types.Type) -> Any:
    return (
        value if kind in (LANES, MASK) else splat(builder, context.cast(builder, value, kind, types.float64))
    )


def _overload(
    function: Any, operand: _Vector, result: _Vector, emit: Callable[..., Any], count: int = 2
) -> None:
    """Give an operator its meaning on vectors. A plain number beside lanes is spread over them."""

    @infer_global(function)
    class Typing(AbstractTemplate):
        def generic(self, args: Sequence[types.Type], kwargs: Any) -> Any:
            numbers = (types.Integer, types.Float) if operand is LANES else ()
            if operand in args and all(arg == operand or isinstance(arg, numbers) for arg in args):
                return signature(result, *(arg if arg == operand else types.float64 for arg in args))
            return None

    def lower(context: Any, builder: Any, sig: Any, args: Any) -> Any:
        return emit(
            builder, *(_widened(context, builder, *pair) for pair in zip(args, sig.args, strict=True))
        )

    lower_builtin(function, *[operand] * count)(lower)
    if count == 2 and operand is LANES:
        lower_builtin(function, LANES, types.float64)(lower)
        lower_builtin(function, types.float64, LANES)(lower)


def _register_operators() -> None:
    def arithmetic(instruction: str) -> Callable[..., Any]:
        return lambda builder, a, b: getattr(builder, instruction)(a, b, flags=("contract",))

    def comparison(symbol: str) -> Callable[..., Any]:
        return lambda builder, a, b: builder.fcmp_ordered(symbol, a, b)

    for name, instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
        for prefix in ("", "i"):
            _overload(getattr(operator, prefix + name), LANES, LANES, arithmetic(instruction))
    for name, symbol in {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "=="}.items():
        _overload(getattr(operator, name), LANES, MASK, comparison(symbol))
    for function in (operator.and_, operator.iand):
        _overload(function, MASK, MASK, lambda builder, a, b: builder.and_(a, b))
    for function in (operator.or_, operator.ior):
        _overload(function, MASK, MASK, lambda builder, a, b: builder.or_(a, b))
    _overload(operator.neg, LANES, LANES, lambda builder, a: builder.fneg(a), 1)
    _overload(abs, LANES, LANES, lambda builder, a: llvm_call(builder, f"fabs.v{WIDTH}f64", a.type, a), 1)


_register_operators()


def word(result: types.Type, kinds: str, emit: Callable[..., Any]) -> Any:
    """A kernel word from ``emit(builder, *arguments)``. In ``kinds``, ``v`` spreads an argument over lanes."""

    def typing(context: Any, *args: types.Type) -> Any:
        def codegen(context: Any, builder: Any, sig: Any, values: Any) -> Any:
            triples = zip(cgutils.unpack_tuple(builder, values[0]), sig.args[0], kinds, strict=True)
            made = emit(
                builder, *(_widened(context, builder, v, t) if k == "v" else v for v, t, k in triples)
            )
            return context.get_dummy_value() if made is None else made

        return result(types.StarArgTuple.from_types([types.unliteral(arg) for arg in args])), codegen

    return intrinsic(typing)


def _addresses(builder: Any, array: Any, position: Any) -> list[Any]:
    whole = builder.fptosi(position, INTEGERS)
    return [builder.gep(array, [builder.extract_element(whole, _I32(lane))]) for lane in range(WIDTH)]


def _gather(builder: Any, array: Any, position: Any) -> Any:
    result = ir.Constant(LANES.llvm, ir.Undefined)
    for lane, address in enumerate(_addresses(builder, array, position)):
        result = builder.insert_element(result, builder.load(address), _I32(lane))
    return result


def _scatter(builder: Any, array: Any, position: Any, value: Any, mask: Any) -> None:
    sink = cgutils.alloca_once(builder, ir.DoubleType())
    for lane, address in enumerate(_addresses(builder, array, position)):
        target = builder.select(builder.extract_element(mask, _I32(lane)), address, sink)
        builder.store(builder.extract_element(value, _I32(lane)), target)


def _rough_power(builder: Any, x: Any, exponent: Any) -> Any:
    # Read as an integer, a float is a broken line through its logarithm.
    one = splat(builder, ir.DoubleType()(float(0x3FF0000000000000)))
    logarithm = builder.fsub(builder.sitofp(builder.bitcast(x, INTEGERS), x.type), one)
    return builder.bitcast(
        builder.fptosi(builder.fadd(builder.fmul(logarithm, exponent), one), INTEGERS), x.type
    )


def _call(builder: Any, routines: Any, number: Any, w: Any, c: Any, at: Any) -> None:
    kind = ir.FunctionType(ir.VoidType(), [w.type, c.type, at.type])
    builder.call(
        builder.inttoptr(builder.load(builder.gep(routines, [number])), kind.as_pointer()), [w, c, at]
    )


def _any_of(builder: Any, mask: Any) -> Any:
    return builder.icmp_unsigned("!=", builder.bitcast(mask, ir.IntType(WIDTH)), ir.IntType(WIDTH)(0))


def _cancelled(builder: Any, flag: Any) -> Any:
    value = builder.load_atomic(flag, "monotonic", 8)
    return builder.icmp_unsigned("!=", value, value.type(0))


def _pick(symbol: str) -> Callable[..., Any]:
    return lambda builder, a, b: builder.select(builder.fcmp_ordered(symbol, a, b), a, b)


#: The words of ``lanes``, and ``count_from(first)``, the lanes ``first, first + 1, ...``.
WORDS: dict[str, Any] = {
    "where": word(LANES, "vvv", lambda builder, mask, yes, no: builder.select(mask, yes, no)),
    "any_of": word(types.boolean, "v", _any_of),
    "negate": word(MASK, "v", lambda builder, mask: builder.xor(mask, ir.Constant(MASK.llvm, [1] * WIDTH))),
    "spread": word(LANES, "vv", lambda builder, number, like: number),
    "larger": word(LANES, "vv", _pick(">")),
    "smaller": word(LANES, "vv", _pick("<")),
    "rough_power": word(LANES, "vv", _rough_power),
    "gather": word(LANES, "-v", _gather),
    "scatter": word(types.void, "-vvv", _scatter),
    "call": word(types.void, "-----", _call),
    "cancelled": word(types.boolean, "-", _cancelled),
    "count_from": word(
        LANES,
        "v",
        lambda builder, first: builder.fadd(first, ir.Constant(LANES.llvm, list(np.arange(WIDTH) * 1.0))),
    ),
}


def reader(record: Any) -> Any:
    """A word that reads a named tuple from an array of its fields."""

    def typing(context: Any, array: Any) -> Any:
        def codegen(context: Any, builder: Any, sig: Any, args: Any) -> Any:
            fields = [builder.load(builder.gep(args[0], [_I32(k)])) for k in range(len(record._fields))]
            return context.make_tuple(builder, sig.return_type, fields)

        return types.NamedUniTuple(array.dtype, len(record._fields), record)(array), codegen

    return intrinsic(typing)


def compile_kernel(kernel: Any, arguments: Sequence[str], words: Mapping[str, Any]) -> tuple[str, str]:
    """The LLVM module of ``kernel``, and the name of its C entry point."""
    options = {"error_model": "numpy", "_nrt": False}
    inline = numba.njit(forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True, **options)
    inner = retarget(kernel, {**WORDS, **words}, inline)
    compiled = numba.cfunc(types.void(*(_ARGUMENT_TYPES[kind] for kind in arguments)), **options)(
        inner.py_func
    )
    return compiled.inspect_llvm(), compiled.native_name
