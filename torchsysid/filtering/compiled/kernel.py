"""The CPU's kernel: the time loop and the resampling, around a program's routines (see ``compiler.lanes``).

Particles lie in blocks of ``WIDTH``, one record of lanes for each block. ``w`` and ``f`` are the same
workspace, as lanes and as floats.
"""

# ruff: noqa: F821
from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from torchsysid.compiler.lanes import Array, Lanes, Workspace, any_of, call, cancelled, larger, spread, where
from torchsysid.filtering.compiled.noise import GOLDEN
from torchsysid.filtering.compiled.program import FOR_FILTER, FOR_ROW, FORESEE, Stage
from torchsysid.filtering.runs import HISTORY, ROWS

#: Particles in a block. Two vector registers a value let the processor overlap their long chains.
WIDTH = 16
#: Entries of normal noise that are made at once, and blocks whose weights are.
POOL, TILE = 512 // WIDTH, 64 // WIDTH
_STRIDE = (WIDTH * GOLDEN + 2**63) % 2**64 - 2**63
_FIELDS = len(Stage._fields)


class Layout(NamedTuple):
    """Sizes, then places in the workspace, then the numbers of the kernel's own routines."""

    parameters: int
    columns: int
    states: int
    record: int  # the program's, and the weight
    particles: int
    blocks: int
    padded: int  # blocks, up to a whole tile
    experiments: int
    keep: int
    rows_kept: int
    p: int
    t: int  # followed by the row's columns
    top: int
    spare: int
    pool: int
    marks: int  # one for each block, and one more
    records: int  # twice over, for resampling
    make_normals: int
    make_weights: int


class Memory(NamedTuple):
    w: Workspace
    f: Array
    routines: Array
    c: Array
    plans: Array  # where each plan's stages start in this array, then the stages


# Words of the CPU target alone.
count_from: Callable[[int], Lanes]
read_layout: Callable[[Array], Layout]
uniforms_at: Callable[[int, Workspace], Lanes]
gather_at: Callable[[Array, int, Lanes], Lanes]
running_max: Callable[[Lanes, Lanes], Lanes]


def filters(
    first: int,
    stop: int,
    flag: Array,
    w: Workspace,
    f: Array,
    layout: Array,
    routines: Array,
    c: Array,
    plans: Array,
    table: Array,
    jobs: Array,
    keys: Array,
    local: Array,
    row_plans: Array,
    log_likelihood: Array,
    failed_at: Array,
    summary: Array,
    history: Array,
    resample_below: float,
) -> None:
    """Run the filters ``first`` to ``stop``. The arrays from ``log_likelihood`` on are those of ``Runs``."""
    m, memory = read_layout(layout), Memory(w, f, routines, c, plans)
    for number in range(first, stop):
        job = 3 * (number % m.experiments)
        enter_filter(m, memory, local, number)
        here, there = m.records, m.records + m.padded * m.record
        _level(m, w, here)
        noise = (keys[number], POOL)  # the counter, and how much of the pool is used
        mass = total = squares = float(m.particles)
        for t in range(jobs[job + 1]):
            if cancelled(flag):
                return
            row = jobs[job] + t
            enter_row(m, memory, table, row, t)

            foreseen = row_plans[2 * row + 1] > 0
            if foreseen:
                top, noise = sweep(m, memory, FORESEE, here, noise)
                total, squares = weigh(m, memory, here, top)
            resampled = total * total < resample_below * m.particles * squares
            if resampled:
                w[m.spare], noise = uniforms_at(noise[0], w), (noise[0] + _STRIDE, noise[1])
                _mark_parents(m, memory, here, m.particles / total, f[m.spare * WIDTH])
                _inherit(m, memory, there, foreseen)
                here, there, mass = there, here, m.particles * (mass / total)
            elif foreseen:
                for block in range(m.blocks):
                    at = here + block * m.record + m.states
                    w[at] = w[at + 1]

            top, noise = sweep(m, memory, row_plans[2 * row], here, noise)
            if not abs(top) < math.inf:
                log_likelihood[number], failed_at[number] = -math.inf, t
                break
            total, squares = weigh(m, memory, here, top)
            term, mass = top + math.log(total / mass), total
            log_likelihood[number] += term
            out = ((number // m.experiments) * m.rows_kept + jobs[job + 2] + t) * (2 + m.states)
            if m.keep >= ROWS:
                summary[out], summary[out + 1] = term, total * total / squares
                for k in range(m.states):
                    summary[out + 2 + k] = _weighted_sum(m, memory, here, k) / total
            if m.keep >= HISTORY:
                _remember(m, memory, here, resampled, history, out * m.particles)


def enter_row(m: Layout, memory: Memory, table: Array, row: int, t: int) -> None:
    """Compute what all particles share in the table's ``row``, which is row ``t`` of its experiment."""
    w = memory.w
    w[m.t] = spread(t, w[0])
    for k in range(m.columns):
        w[m.t + 1 + k] = spread(table[row * m.columns + k], w[0])
    call(memory.routines, FOR_ROW, w, memory.c, 0)


def enter_filter(m: Layout, memory: Memory, local: Array, number: int) -> None:
    """Compute what depends on the parameters alone."""
    w = memory.w
    for k in range(m.parameters):
        w[m.p + k] = spread(local[number * m.parameters + k], w[0])
    call(memory.routines, FOR_FILTER, w, memory.c, 0)


def _level(m: Layout, w: Workspace, records: int) -> None:
    """Give the particles equal weights, and the padding none."""
    for block in range(m.padded):
        real = count_from(block * WIDTH) < m.particles
        w[records + block * m.record + m.states] = where(real, 0, -math.inf)


def sweep(
    m: Layout, memory: Memory, plan: int, records: int, noise: tuple[int, int]
) -> tuple[float, tuple[int, int]]:
    """Take every particle through a plan. Returns the largest log weight, and the state of the noise."""
    w, plans = memory.w, memory.plans
    counter, used = noise
    top = spread(-math.inf, w[0])
    for block in range(m.blocks):
        at = records + block * m.record
        for stage in range(plans[plan], plans[plan + 1], _FIELDS):
            pending = plans[stage + 1]
            while pending < 0 or any_of(w[pending] > 0.0):
                for k in range(plans[stage + 3]):
                    if used == POOL:
                        counter, used = uniforms(w, m.pool, POOL, counter), 0
                        call(memory.routines, m.make_normals, w, memory.c, 0)
                    w[plans[stage + 2] + k] = w[m.pool + used]
                    used += 1
                counter = uniforms(w, plans[stage + 4], plans[stage + 5], counter)
                call(memory.routines, plans[stage], w, memory.c, at)
                if pending < 0:
                    break
        top = larger(w[at + m.states], top)
    w[m.spare] = top
    largest = -math.inf
    for lane in range(WIDTH):
        largest = max(largest, memory.f[m.spare * WIDTH + lane])
    return largest, (counter, used)


def uniforms(w: Workspace, at: int, count: int, counter: int) -> int:
    """Fill ``count`` entries from ``at`` with uniform noise, and return the new counter."""
    for k in range(count):
        w[at + k] = uniforms_at(counter, w)
        counter += _STRIDE
    return counter


def weigh(m: Layout, memory: Memory, records: int, top: float) -> tuple[float, float]:
    """Take ``top`` from the log weights and store the weights. Returns their sum and sum of squares."""
    w = memory.w
    if m.particles == 1:  # a simulation, whose rows would cost twice as much with a whole tile of weights
        w[records + m.states] -= top
        w[records + m.record - 1] = where(w[records + m.states] == 0.0, 1.0, 0.0)
        return 1.0, 1.0
    w[m.top] = spread(top, w[0])
    total = squares = spread(0.0, w[0])
    for first in range(0, m.padded, TILE):
        at = records + first * m.record
        call(memory.routines, m.make_weights, w, memory.c, at)
        for block in range(TILE):
            weight = w[at + (block + 1) * m.record - 1]
            total, squares = total + weight, squares + weight * weight
    return _sum(m, memory, total), _sum(m, memory, squares)


def _sum(m: Layout, memory: Memory, lanes: Lanes) -> float:
    memory.w[m.spare], total = lanes, 0.0
    for lane in range(WIDTH):
        total += memory.f[m.spare * WIDTH + lane]
    return total


def _weighted_sum(m: Layout, memory: Memory, records: int, entry: int) -> float:
    w = memory.w
    if m.particles == 1:
        return memory.f[(records + entry) * WIDTH]
    total = spread(0.0, w[0])
    for block in range(m.blocks):
        at = records + block * m.record
        weight = w[at + m.record - 1]
        total = total + where(weight > 0.0, weight * w[at + entry], 0.0)
    return _sum(m, memory, total)


def _mark_parents(m: Layout, memory: Memory, records: int, scale: float, offset: float) -> None:
    """Systematic resampling, without branches: each particle marks the place of its first child.

    One without children is overwritten by the next. A mark is where the particle lies among the floats.
    """
    w, f, level = memory.w, memory.f, offset
    for block in range(m.blocks):
        w[m.marks + block] = spread(0.0, w[0])
    for block in range(m.blocks):
        at = (records + block * m.record) * WIDTH
        for lane in range(WIDTH):
            f[m.marks * WIDTH + min(int(level), m.blocks * WIDTH)] = at + lane
            level += scale * f[at + (m.record - 1) * WIDTH + lane]


def _inherit(m: Layout, memory: Memory, records: int, foreseen: bool) -> None:
    """Spread each mark over its children and copy the states. A child's weight undoes a lookahead."""
    w, f = memory.w, memory.f
    parents = spread(0.0, w[0])
    _level(m, w, records)
    for block in range(m.blocks):
        at = records + block * m.record
        parents = w[m.marks + block] = running_max(w[m.marks + block], parents)
        for k in range(m.states):
            w[at + k] = gather_at(f, k * WIDTH, parents)
        if foreseen:
            before = gather_at(f, (m.states + 1) * WIDTH, parents)
            after = gather_at(f, m.states * WIDTH, parents)
            w[at + m.states] = where(w[at + m.states] < 0.0, -math.inf, before - after)


def _remember(m: Layout, memory: Memory, records: int, resampled: bool, history: Array, out: int) -> None:
    f, span = memory.f, m.record * WIDTH
    for k in range(m.particles):
        at = records * WIDTH + k // WIDTH * span + k % WIDTH
        mark = int(f[m.marks * WIDTH + k]) - m.records * WIDTH
        parent = mark // span % m.padded * WIDTH + mark % WIDTH
        history[out + k] = f[at + m.states * WIDTH]
        history[out + m.particles + k] = parent if resampled else k
        for entry in range(m.states):
            history[out + (2 + entry) * m.particles + k] = f[at + entry * WIDTH]
