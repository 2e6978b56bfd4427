"""The CPU target: Numba compiles a kernel with lanes as LLVM vectors, so it is SIMD by construction."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numba
from llvmlite import binding as llvm
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from torchsysid.compiler.lanes import retarget
from torchsysid.compiler.vectors import I32, I64, LANES, MASK, LanesType, widened, word


def _whole(builder: Any, lanes: Any) -> Any:
    return builder.fptosi(lanes, ir.VectorType(I64, lanes.type.count))


def gather_lanes(builder: Any, array: Any, position: Any) -> Any:
    """Each lane's own entry of an array."""
    whole, result = _whole(builder, position), ir.Constant(position.type, ir.Undefined)
    for lane in map(I32, range(position.type.count)):
        value = builder.load(builder.gep(array, [builder.extract_element(whole, lane)]))
        result = builder.insert_element(result, value, lane)
    return result


def _each_lane(builder: Any, mask: Any, vectors: Sequence[Any], body: Callable[..., None]) -> None:
    """Emit ``body(lane, *that lane of each vector)`` in a loop over the lanes of the mask alone."""
    spilled = [
        builder.bitcast(cgutils.alloca_once_value(builder, v), v.type.element.as_pointer()) for v in vectors
    ]
    bits = cgutils.alloca_once_value(
        builder, builder.zext(builder.bitcast(mask, ir.IntType(mask.type.count)), I64)
    )
    test, run, done = (builder.append_basic_block(name) for name in ("test", "run", "done"))
    builder.branch(test)
    builder.position_at_end(test)
    left = builder.load(bits)
    builder.cbranch(builder.icmp_unsigned("!=", left, I64(0)), run, done)
    builder.position_at_end(run)
    lane = builder.cttz(left, cgutils.true_bit)
    builder.store(builder.and_(left, builder.sub(left, I64(1))), bits)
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
        builder.sitofp(builder.bitcast(x, ir.VectorType(I64, x.type.count)), x.type), one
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
    steps = ir.Constant(LanesType(width).llvm, [float(lane) for lane in range(width)])

    def typing(context: Any, first: Any) -> Any:
        def codegen(context: Any, builder: Any, sig: Any, args: Any) -> Any:
            return builder.fadd(widened(context, builder, args[0], sig.args[0], width), steps)

        return LanesType(width)(first), codegen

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
            fields = [builder.load(builder.gep(args[0], [I32(k)])) for k in range(len(record._fields))]
            return context.make_tuple(builder, sig.return_type, fields)

        return types.NamedUniTuple(array.dtype, len(record._fields), record)(array), codegen

    return intrinsic(typing)


def compile_kernel(
    kernel: Any, arguments: Sequence[str], words: Mapping[str, Any], width: int
) -> tuple[str, str]:
    """The LLVM module of ``kernel``, not yet optimised, and the name of its C entry point.

    Besides the words of ``lanes``, the kernel may use ``WIDTH`` and ``count_from``.
    """
    known: dict[str, Any] = {"int": types.int64, "float": types.float64, "lane": LanesType(width)}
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
