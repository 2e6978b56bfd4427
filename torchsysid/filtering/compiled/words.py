"""The words that the CPU's filter kernel needs beyond those of ``compiler.simd``."""

from __future__ import annotations

from typing import Any

from llvmlite import ir

from torchsysid.compiler.native import WIDTH
from torchsysid.compiler.simd import INTEGERS, LANES, splat, word
from torchsysid.filtering.compiled.noise import GOLDEN, LAST_SHIFT, ROUNDS


def _each(number: int) -> Any:
    return ir.Constant(INTEGERS, [number] * WIDTH)


def _uniforms_at(builder: Any, counter: Any) -> Any:
    """The stream's next numbers, strictly between 0 and 1."""
    steps = ir.Constant(INTEGERS, [k * GOLDEN % 2**64 for k in range(WIDTH)])
    bits = builder.add(splat(builder, counter), steps)
    for shift, factor in ROUNDS:
        bits = builder.mul(builder.xor(bits, builder.lshr(bits, _each(shift))), _each(factor))
    bits = builder.xor(bits, builder.lshr(bits, _each(LAST_SHIFT)))
    from_one = builder.bitcast(builder.or_(builder.lshr(bits, _each(12)), _each(0x3FF << 52)), LANES.llvm)
    return builder.fsub(from_one, ir.Constant(LANES.llvm, [1 - 2.0**-53] * WIDTH))


def _gather_at(builder: Any, array: Any, offset: Any, positions: Any, first: Any) -> Any:
    """``array[offset + positions[first + lane]]`` in each lane."""
    array, positions = builder.gep(array, [offset]), builder.gep(positions, [first])
    result = ir.Constant(LANES.llvm, ir.Undefined)
    for lane in map(ir.IntType(32), range(WIDTH)):
        address = builder.gep(array, [builder.load(builder.gep(positions, [lane]))])
        result = builder.insert_element(result, builder.load(address), lane)
    return result


WORDS = {"uniforms_at": word(LANES, "-", _uniforms_at), "gather_at": word(LANES, "----", _gather_at)}
