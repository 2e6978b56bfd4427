"""The words that the CPU's filter kernel needs beyond those of ``compiler.simd``."""

from __future__ import annotations

from typing import Any

from llvmlite import ir

from torchsysid.compiler.simd import gather_lanes
from torchsysid.compiler.vectors import LANES, splat, word
from torchsysid.filtering.compiled.kernel import WIDTH
from torchsysid.filtering.compiled.noise import GOLDEN, LAST_SHIFT, ROUNDS

INTEGERS, FLOATS = (ir.VectorType(element, WIDTH) for element in (ir.IntType(64), ir.DoubleType()))


def _each(number: int) -> Any:
    return ir.Constant(INTEGERS, [number] * WIDTH)


def _uniforms_at(builder: Any, counter: Any, like: Any) -> Any:
    """The stream's next numbers, strictly between 0 and 1."""
    steps = ir.Constant(INTEGERS, [k * GOLDEN % 2**64 for k in range(WIDTH)])
    bits = builder.add(splat(builder, counter, WIDTH), steps)
    for shift, factor in ROUNDS:
        bits = builder.mul(builder.xor(bits, builder.lshr(bits, _each(shift))), _each(factor))
    bits = builder.xor(bits, builder.lshr(bits, _each(LAST_SHIFT)))
    from_one = builder.bitcast(builder.or_(builder.lshr(bits, _each(12)), _each(0x3FF << 52)), FLOATS)
    return builder.fsub(from_one, ir.Constant(FLOATS, [1 - 2.0**-53] * WIDTH))


def _gather_at(builder: Any, array: Any, offset: Any, positions: Any) -> Any:
    """``array[offset + position]`` in each lane."""
    return gather_lanes(builder, builder.gep(array, [offset]), positions)


def _running_max(builder: Any, lanes: Any, before: Any) -> Any:
    """In each lane the largest so far, counting from the last lane of ``before``."""

    def with_lanes_of(other: Any, order: list[int]) -> Any:
        moved = builder.shuffle_vector(other, other, ir.Constant(ir.VectorType(ir.IntType(32), WIDTH), order))
        return builder.select(builder.fcmp_ordered(">", moved, lanes), moved, lanes)

    for power in range(WIDTH.bit_length() - 1):
        lanes = with_lanes_of(lanes, [max(0, lane - 2**power) for lane in range(WIDTH)])
    return with_lanes_of(before, [WIDTH - 1] * WIDTH)


WORDS = {
    "uniforms_at": word(LANES, "--", _uniforms_at),
    "gather_at": word(LANES, "--v", _gather_at),
    "running_max": word(LANES, "vv", _running_max),
}
