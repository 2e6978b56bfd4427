"""The CUDA kernel: one block of threads for each filter, around the same routines as the CPU's.

Thread k has the particles k, k + threads, and so on. It takes each through its plan in its own workspace,
which becomes registers. Between rows the records lie in ``cloud``, entry by entry, twice over for resampling.
"""

# ruff: noqa: F821
from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from torchsysid.compiler.lanes import Array, Workspace, call
from torchsysid.filtering.compiled.noise import GOLDEN, LAST_SHIFT, ROUNDS
from torchsysid.filtering.compiled.program import FOR_FILTER, FOR_ROW, FORESEE
from torchsysid.filtering.runs import HISTORY, ROWS

MOST_THREADS = 256
KINDS = "int int int int int float floats floats floats ints ints ints " + "floats " * 5

(_SHIFT_1, _FACTOR_1), (_SHIFT_2, _FACTOR_2) = (map(np.uint64, np.array(r).view(np.uint64)) for r in ROUNDS)
_GOLDEN, _SHIFT_3 = np.uint64(GOLDEN % 2**64), np.uint64(LAST_SHIFT)


class Shape(NamedTuple):
    """Sizes, then places in the workspace, then the routine that makes a pair of normal numbers."""

    parameters: int
    columns: int
    states: int
    record: int
    auxiliary: int
    p: int
    t: int
    pair: int  # followed by whether its second number is still unused
    at: int  # of the record
    make_normals: int


# Set for each program. ``advance(plan, w, c, counter)`` takes the particle in the workspace through a plan.
cuda: Any
SHAPE: Shape
LENGTH: int
advance: Callable[[int, Workspace, Array, Array], None]


def filters(
    first: int,
    particles: int,
    experiments: int,
    keep: int,
    rows_kept: int,
    resample_below: float,
    cloud: Array,
    c: Array,
    table: Array,
    row_plans: Array,
    jobs: Array,
    keys: Array,
    local: Array,
    log_likelihood: Array,
    failed_at: Array,
    summary: Array,
    history: Array,
) -> None:
    m, n, me, number = SHAPE, particles, cuda.threadIdx.x, first + cuda.blockIdx.x
    w, counter = cuda.local.array(LENGTH, np.float64), cuda.local.array(1, np.uint64)
    sums = cuda.shared.array(MOST_THREADS, np.float64)
    others = cuda.shared.array(MOST_THREADS, np.float64)
    counter[0], w[m.pair + 2] = np.uint64(keys[number]) + np.uint64(me) * _GOLDEN, 0.0
    for k in range(m.parameters):
        w[m.p + k] = local[number * m.parameters + k]
    call(0, FOR_FILTER, w, c, 0)
    job, here = 3 * (number % experiments), 2 * cuda.blockIdx.x * m.record * n
    there = here + m.record * n
    for i in range(me, n, cuda.blockDim.x):
        cloud[here + m.states * n + i] = 0.0
    top = whole = 0.0  # the stored log weights count from top
    mass = total = squares = float(n)
    for t in range(jobs[job + 1]):
        row, out = jobs[job] + t, ((number // experiments) * rows_kept + jobs[job + 2] + t) * (2 + m.states)
        w[m.t] = t
        for k in range(m.columns):
            w[m.t + 1 + k] = table[row * m.columns + k]
        call(0, FOR_ROW, w, c, 0)

        foreseen = m.auxiliary > 0 and row_plans[2 * row + 1] > 0
        if foreseen:
            top = _largest(others, _sweep(FORESEE, w, c, counter, cloud, here, n, top))
            total, squares = _weigh(sums, others, cloud, here + m.states * n, n, top)
        parents = (out + 1) * n if keep >= HISTORY else -1
        if total * total < resample_below * n * squares:
            cuda.syncthreads()
            if me == 0:
                others[0] = uniform(counter)
            cuda.syncthreads()
            _resample(sums, others[0], cloud, here, there, n, top, foreseen, history, parents)
            cuda.syncthreads()
            here, there, mass, top = there, here, n * (mass / total), 0.0
        elif foreseen or parents >= 0:
            for i in range(me, n, cuda.blockDim.x):
                if foreseen:
                    cloud[here + m.states * n + i] = cloud[here + (m.states + 1) * n + i]
                if parents >= 0:
                    history[parents + i] = i
            top = 0.0 if foreseen else top

        top = _largest(others, _sweep(row_plans[2 * row], w, c, counter, cloud, here, n, top))
        if not abs(top) < math.inf:
            whole, failed_at[number] = -math.inf, t
            break
        if keep >= ROWS:
            _record(sums, others, cloud, here, n, top, summary, out + 2, history, parents)
        total, squares = _weigh(sums, others, cloud, here + m.states * n, n, top)
        if me == 0:
            term = top + math.log(total / mass)
            whole += term
            if keep >= ROWS:
                summary[out], summary[out + 1] = term, total * total / squares
        mass = total
    if me == 0:
        log_likelihood[number] = whole


def uniform(counter: Array) -> float:
    """The thread's next number of the filter's stream, strictly between 0 and 1."""
    bits = counter[0]
    counter[0] = bits + np.uint64(cuda.blockDim.x) * _GOLDEN
    bits = (bits ^ (bits >> _SHIFT_1)) * _FACTOR_1
    bits = (bits ^ (bits >> _SHIFT_2)) * _FACTOR_2
    return np.float64((bits ^ (bits >> _SHIFT_3)) >> np.uint64(12)) * 2.0**-52 + 2.0**-53


def normal(w: Workspace, c: Array, counter: Array) -> float:
    m = SHAPE
    if w[m.pair + 2] > 0.0:
        w[m.pair + 2] = 0.0
        return w[m.pair + 1]  # type: ignore[no-any-return]
    w[m.pair], w[m.pair + 1], w[m.pair + 2] = uniform(counter), uniform(counter), 1.0
    call(0, m.make_normals, w, c, 0)
    return w[m.pair]  # type: ignore[no-any-return]


def _sweep(
    plan: int, w: Workspace, c: Array, counter: Array, cloud: Array, here: int, n: int, top: float
) -> float:
    """Take the thread's particles through a plan. Returns their largest log weight."""
    m, largest = SHAPE, -math.inf
    for i in range(cuda.threadIdx.x, n, cuda.blockDim.x):
        for k in range(m.states + 1):
            w[m.at + k] = cloud[here + k * n + i]
        w[m.at + m.states] -= top
        advance(plan, w, c, counter)
        for k in range(m.record):
            cloud[here + k * n + i] = w[m.at + k]
        largest = max(largest, w[m.at + m.states])
    return largest


def _largest(shared: Array, value: float) -> float:
    me, half = cuda.threadIdx.x, cuda.blockDim.x >> 1
    cuda.syncthreads()
    shared[me] = value
    while half:
        cuda.syncthreads()
        if me < half:
            shared[me] = max(shared[me], shared[me + half])
        half >>= 1
    cuda.syncthreads()
    return shared[0]  # type: ignore[no-any-return]


def _accumulate(sums: Array, others: Array, a: float, b: float) -> tuple[float, float]:
    """The block's totals of ``a`` and ``b``. The running sums of ``a`` over the threads stay in ``sums``."""
    me, last, distance = cuda.threadIdx.x, cuda.blockDim.x - 1, 1
    while distance <= last:
        cuda.syncthreads()
        sums[me], others[me] = a, b
        cuda.syncthreads()
        if me >= distance:
            a, b = a + sums[me - distance], b + others[me - distance]
        distance *= 2
    cuda.syncthreads()
    sums[me], others[me] = a, b
    cuda.syncthreads()
    return sums[last], others[last]


def _weigh(
    sums: Array, others: Array, cloud: Array, log_weights: int, n: int, top: float
) -> tuple[float, float]:
    total = squares = 0.0
    for i in range(cuda.threadIdx.x, n, cuda.blockDim.x):
        weight = math.exp(cloud[log_weights + i] - top)
        total, squares = total + weight, squares + weight * weight
    return _accumulate(sums, others, total, squares)


def _resample(
    sums: Array,
    offset: float,
    cloud: Array,
    here: int,
    there: int,
    n: int,
    top: float,
    foreseen: bool,
    history: Array,
    parents: int,
) -> None:
    """Systematic resampling, in the order of the threads. Each writes the children of its own particles."""
    m, me, threads = SHAPE, cuda.threadIdx.x, cuda.blockDim.x
    scale = n / sums[threads - 1]
    level = offset + scale * sums[me - 1] if me else offset
    child, last = (
        min(int(level), n),
        min(int(offset + scale * sums[me]), n) if me + 1 < min(threads, n) else n,
    )
    for i in range(me, n, threads):
        log_weight = cloud[here + m.states * n + i] - top
        level += scale * math.exp(log_weight)
        inherited = cloud[here + (m.states + 1) * n + i] - log_weight if foreseen else 0.0
        stop = min(int(level), last) if i + threads < n else last
        while child < stop:
            for k in range(m.states):
                cloud[there + k * n + child] = cloud[here + k * n + i]
            cloud[there + m.states * n + child] = inherited
            if parents >= 0:
                history[parents + child] = i
            child += 1


def _record(
    sums: Array,
    others: Array,
    cloud: Array,
    here: int,
    n: int,
    top: float,
    summary: Array,
    means: int,
    history: Array,
    parents: int,
) -> None:
    """Write the row's means, and its particles if there is a place for their ``parents``."""
    m = SHAPE
    for k in range(m.states):
        total = moment = 0.0
        for i in range(cuda.threadIdx.x, n, cuda.blockDim.x):
            log_weight, x = cloud[here + m.states * n + i] - top, cloud[here + k * n + i]
            weight = math.exp(log_weight)
            if weight > 0.0:
                total, moment = total + weight, moment + weight * x
            if parents >= 0:
                history[parents - n + i], history[parents + (1 + k) * n + i] = log_weight, x
        total, moment = _accumulate(sums, others, total, moment)
        if cuda.threadIdx.x == 0:
            summary[means + k] = moment / total
