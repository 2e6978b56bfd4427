"""The CPU target: Numba compiles a kernel with lanes as LLVM vectors, so it is SIMD by construction."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numba
from llvmlite import binding as llvm
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.typing.templates import AbstractTemplate, infer_global, signature
from numba.extending import intrinsic, lower_builtin, models, register_model

from torchsysid.compiler.lanes import retarget
from torchsysid.compiler.native import WIDTH

_I32, _I64 = ir.IntType(32), ir.IntType(64)


class _Vector(types.Type):
    element: ir.Type

    def __init__(self, width: int) -> None:
        super().__init__(f"torchsysid{type(self).__name__}{width}")
        self.width, self.llvm = width, ir.VectorType(self.element, width)


class _Lanes(_Vector):
    element = ir.DoubleType()


class _Mask(_Vector):
    element = ir.IntType(1)


@register_model(_Lanes)
@register_model(_Mask)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: _Vector) -> None:
        super().__init__(manager, vector, vector.llvm)


LANES, MASK, INTEGERS = _Lanes(WIDTH), _Mask(WIDTH), ir.VectorType(_I64, WIDTH)


def splat(builder: Any, scalar: Any, width: int = WIDTH) -> Any:
    """An LLVM scalar in every lane."""
    empty = ir.Constant(ir.VectorType(scalar.type, width), ir.Undefined)
    first = builder.insert_element(empty, scalar, _I32(0))
    return builder.shuffle_vector(first, empty, ir.Constant(ir.VectorType(_I32, width), None))


def llvm_call(builder: Any, name: str, result: ir.Type, *args: Any) -> Any:
    """Call an LLVM intrinsic."""
    kind = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}"), args)


def _width(kinds: Sequence[types.Type]) -> int:
    """That of the first vector, or array of vectors, among these."""
    vectors = (getattr(kind, "dtype", kind) for kind in kinds)
    return next((vector.width for vector in vectors if isinstance(vector, _Vector)), WIDTH)


def _widened(context: Any, builder: Any, value: Any, kind: types.Type, width: int) -> Any:
    if isinstance(kind, _Vector):
        return value
    return splat(builder, context.cast(builder, value, kind, types.float64), width)


def _overload(function: Any, operand: type, result: type, emit: Callable[..., Any], count: int = 2) -> None:
    """Give an operator its meaning on vectors. A plain number beside lanes is spread over them."""
    allowed = (operand, types.Integer, types.Float) if operand is _Lanes else operand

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
        return emit(builder, *(_widened(context, builder, *pair, _width(sig.args)) for pair in pairs))

    lower_builtin(function, *[operand] * count)(lower)
    if count == 2 and operand is _Lanes:
        lower_builtin(function, _Lanes, types.float64)(lower)
        lower_builtin(function, types.float64, _Lanes)(lower)


def _register_operators() -> None:
    def arithmetic(instruction: str) -> Callable[..., Any]:
        return lambda builder, a, b: getattr(builder, instruction)(a, b, flags=("contract",))

    def comparison(symbol: str) -> Callable[..., Any]:
        return lambda builder, a, b: builder.fcmp_ordered(symbol, a, b)

    for name, instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
        for prefix in ("", "i"):
            _overload(getattr(operator, prefix + name), _Lanes, _Lanes, arithmetic(instruction))
    for name, symbol in {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "=="}.items():
        _overload(getattr(operator, name), _Lanes, _Mask, comparison(symbol))
    for function in (operator.and_, operator.iand):
        _overload(function, _Mask, _Mask, lambda builder, a, b: builder.and_(a, b))
    for function in (operator.or_, operator.ior):
        _overload(function, _Mask, _Mask, lambda builder, a, b: builder.or_(a, b))
    _overload(operator.neg, _Lanes, _Lanes, lambda builder, a: builder.fneg(a), 1)
    _overload(
        abs, _Lanes, _Lanes, lambda builder, a: llvm_call(builder, f"fabs.v{a.type.count}f64", a.type, a), 1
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
                builder, *(_widened(context, builder, v, t, width) if k == "v" else v for v, t, k in triples)
            )
            return context.get_dummy_value() if made is None else made

        returned = type(result)(width) if isinstance(result, _Vector) else result
        return returned(types.StarArgTuple.from_types([types.unliteral(arg) for arg in args])), codegen

    return intrinsic(typing)


def _whole(builder: Any, lanes: Any) -> Any:
    return builder.fptosi(lanes, ir.VectorType(_I64, lanes.type.count))


def gather_lanes(builder: Any, array: Any, position: Any) -> Any:
    """Each lane's own entry of an array."""
    whole, result = _whole(builder, position), ir.Constant(position.type, ir.Undefined)
    for lane in map(_I32, range(position.type.count)):
        value = builder.load(builder.gep(array, [builder.extract_element(whole, lane)]))
        result = builder.insert_element(result, value, lane)
    return result


def _each_lane(builder: Any, mask: Any, vectors: Sequence[Any], body: Callable[..., None]) -> None:
    """Emit ``body(lane, *that lane of each vector)`` in a loop over the lanes of the mask alone."""
    spilled = [
        builder.bitcast(cgutils.alloca_once_value(builder, v), v.type.element.as_pointer()) for v in vectors
    ]
    bits = cgutils.alloca_once_value(
        builder, builder.zext(builder.bitcast(mask, ir.IntType(mask.type.count)), _I64)
    )
    test, run, done = (builder.append_basic_block(name) for name in ("test", "run", "done"))
    builder.branch(test)
    builder.position_at_end(test)
    left = builder.load(bits)
    builder.cbranch(builder.icmp_unsigned("!=", left, _I64(0)), run, done)
    builder.position_at_end(run)
    lane = builder.cttz(left, cgutils.true_bit)
    builder.store(builder.and_(left, builder.sub(left, _I64(1))), bits)
    body(lane, *(builder.load(builder.gep(values, [lane])) for values in spilled))
    builder.branch(test)
    builder.position_at_end(done)


def _scatter(builder: Any, array: Any, position: Any, value: Any, mask: Any) -> None:
    def body(lane: Any, whole: Any, number: Any) -> None:
        builder.store(number, builder.gep(array, [whole]))

    _each_lane(builder, mask, [_whole(builder, position), value], body)


def _fetch(builder: Any, w: Any, at: Any, count: Any, array: Any, position: Any, mask: Any) -> None:
    def body(lane: Any, whole: Any) -> None:
        with cgutils.for_range(builder, count) as loop:
            entry = builder.bitcast(builder.gep(w, [builder.add(at, loop.index)]), array.type)
            value = builder.load(builder.gep(array, [builder.add(whole, loop.index)]))
            builder.store(value, builder.gep(entry, [lane]))

    _each_lane(builder, mask, [_whole(builder, position)], body)


def _rough_power(builder: Any, x: Any, exponent: Any) -> Any:
    # Read as an integer, a float is a broken line through its logarithm.
    one = ir.Constant(x.type, [float(0x3FF0000000000000)] * x.type.count)
    logarithm = builder.fsub(
        builder.sitofp(builder.bitcast(x, ir.VectorType(_I64, x.type.count)), x.type), one
    )
    return builder.bitcast(_whole(builder, builder.fadd(builder.fmul(logarithm, exponent), one)), x.type)


def _call(builder: Any, routines: Any, number: Any, w: Any, c: Any, at: Any) -> None:
    kind = ir.FunctionType(ir.VoidType(), [w.type, c.type, at.type])
    address = builder.load(builder.gep(routines, [number]))
    builder.call(builder.inttoptr(address, kind.as_pointer()), [w, c, at])


def _any_of(builder: Any, mask: Any) -> Any:
    bits = ir.IntType(mask.type.count)
    return builder.icmp_unsigned("!=", builder.bitcast(mask, bits), bits(0))


def _cancelled(builder: Any, flag: Any) -> Any:
    value = builder.load_atomic(flag, "monotonic", 8)
    return builder.icmp_unsigned("!=", value, value.type(0))


def _pick(symbol: str) -> Callable[..., Any]:
    return lambda builder, a, b: builder.select(builder.fcmp_ordered(symbol, a, b), a, b)


def _counter(width: int) -> Any:
    """The word ``count_from(first)``: the lanes ``first, first + 1, ...``."""
    steps = ir.Constant(_Lanes(width).llvm, [float(lane) for lane in range(width)])

    def typing(context: Any, first: Any) -> Any:
        def codegen(context: Any, builder: Any, sig: Any, args: Any) -> Any:
            return builder.fadd(_widened(context, builder, args[0], sig.args[0], width), steps)

        return _Lanes(width)(first), codegen

    return intrinsic(typing)


#: The words of ``lanes``.
WORDS: dict[str, Any] = {
    "where": word(LANES, "vvv", lambda builder, mask, yes, no: builder.select(mask, yes, no)),
    "any_of": word(types.boolean, "v", _any_of),
    "negate": word(
        MASK, "v", lambda builder, mask: builder.xor(mask, ir.Constant(mask.type, [1] * mask.type.count))
    ),
    "spread": word(LANES, "vv", lambda builder, number, like: number),
    "larger": word(LANES, "vv", _pick(">")),
    "smaller": word(LANES, "vv", _pick("<")),
    "rough_power": word(LANES, "vv", _rough_power),
    "gather": word(LANES, "-v", gather_lanes),
    "scatter": word(types.void, "-vvv", _scatter),
    "fetch": word(types.void, "----vv", _fetch),
    "call": word(types.void, "-----", _call),
    "cancelled": word(types.boolean, "-", _cancelled),
}


def reader(record: Any) -> Any:
    """A word that reads a named tuple from an array of its fields."""

    def typing(context: Any, array: Any) -> Any:
        def codegen(context: Any, builder: Any, sig: Any, args: Any) -> Any:
            fields = [builder.load(builder.gep(args[0], [_I32(k)])) for k in range(len(record._fields))]
            return context.make_tuple(builder, sig.return_type, fields)

        return types.NamedUniTuple(array.dtype, len(record._fields), record)(array), codegen

    return intrinsic(typing)


def compile_kernel(
    kernel: Any, arguments: Sequence[str], words: Mapping[str, Any], width: int
) -> tuple[str, str]:
    """The LLVM module of ``kernel``, not yet optimised, and the name of its C entry point.

    Besides the words of ``lanes``, the kernel may use ``WIDTH`` and ``count_from``.
    """
    known: dict[str, Any] = {"int": types.int64, "float": types.float64, "lane": _Lanes(width)}
    known |= {f"{name}s": types.CPointer(kind) for name, kind in known.items()}
    options: Any = {"error_model": "numpy", "_nrt": False, "_dbg_optnone": True}
    helper = numba.njit(**options | {"no_cpython_wrapper": True, "no_cfunc_wrapper": True})
    inner = retarget(kernel, {**WORDS, "WIDTH": width, "count_from": _counter(width), **words}, helper)
    compiled = numba.cfunc(types.void(*(known[kind] for kind in arguments)), **options)(inner.py_func)
    # Tuned for a recent x86, LLVM unrolls each loop over the states sixteenfold, which slows short ones.
    tuning = '"tune-cpu"="k8"' if "x86_64" in llvm.get_process_triple() else ""
    source = compiled.inspect_llvm().replace("{ noinline optnone }", f"{{ alwaysinline {tuning} }}")
    source = source.replace("{ noinline }", "{ alwaysinline }")
    # Numba's own int(), min() and max() lack that tuning, and so would stay calls.
    source = re.sub(r"(?m)^(define .*@_ZN5numba.*) \{$", r"\1 alwaysinline {", source)
    return re.sub(r"(?m)^(define .*@cfunc.*) \{$", rf"\1 {tuning} {{", source), compiled.native_name
