"""The CPU's kernel for the smoother: paths go backwards through a filter's history (see ``smoother``).

A lane is one path. Its record holds a state and the one that follows, and the plan ``_DENSITY`` weighs it by
the transition's density. The second set of records holds what a path remembers during one row.
"""

# ruff: noqa: F821
from __future__ import annotations

from collections.abc import Callable

from torchsysid.compiler.lanes import Array, Lanes, Workspace, cancelled, smaller, spread, where
from torchsysid.filtering.compiled.kernel import (
    POOL,
    WIDTH,
    Layout,
    Memory,
    enter_filter,
    enter_row,
    sweep,
    uniforms,
    weigh,
)
from torchsysid.filtering.compiled.program import PLANS

_DENSITY = PLANS.index(("move", "weigh"))
#: A path's memory: the ancestor that it has and the one that it tries, each with its log density.
_KEPT, _KEPT_SCORE, _TRIED, _TRIED_SCORE = range(4)

count_from: Callable[[int], Lanes]
read_layout: Callable[[Array], Layout]
gather_at: Callable[[Array, int, Lanes], Lanes]


def backward(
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
    history: Array,
    paths: Array,
    tries: int,
) -> None:
    """For the filters ``first`` to ``stop``, turn ``paths`` from draws of the filter into the smoother's."""
    m, memory = read_layout(layout), Memory(w, f, routines, c, plans)
    count, entries, memories = m.particles, m.states // 2, m.padded * m.record
    for number in range(first, stop):
        job = 3 * (number % m.experiments)
        enter_filter(m, memory, local, number)
        noise = (keys[number], POOL)
        for t in range(jobs[job + 1] - 1, 0, -1):
            if cancelled(flag):
                return
            enter_row(m, memory, table, jobs[job] + t, t)
            row = (number // m.experiments) * m.rows_kept + jobs[job + 2] + t
            now, before = row * (2 + entries) * count, (row - 1) * (2 + entries) * count
            for attempt in range(1 + tries):
                for block in range(m.blocks):
                    at = m.records + block * m.record
                    if attempt == 0:  # the particle's own ancestor
                        own = gather_at(paths, row * count, smaller(count_from(block * WIDTH), count - 1))
                        _load(w, at + entries, history, now, own, entries, count)
                        tried = gather_at(history, now + count, own)
                    else:
                        noise = (uniforms(w, m.spare, 1, noise[0]), noise[1])
                        tried = gather_at(paths, (row - 1) * count, smaller(w[m.spare] * count, count - 1))
                    _load(w, at, history, before, tried, entries, count)
                    w[at + memories + _TRIED], w[at + m.states] = tried, spread(0.0, w[0])
                _, noise = sweep(m, memory, _DENSITY, m.records, noise)
                noise = (_choose(m, memory, attempt == 0, noise[0]), noise[1])
            for k in range(count):
                kept = m.records + memories + k // WIDTH * m.record + _KEPT
                paths[(row - 1) * count + k] = f[kept * WIDTH + k % WIDTH]


def _load(
    w: Workspace, at: int, history: Array, row: int, particles: Lanes, entries: int, count: int
) -> None:
    for k in range(entries):
        w[at + k] = gather_at(history, row + (2 + k) * count, particles)


def _choose(m: Layout, memory: Memory, always: bool, counter: int) -> int:
    """Metropolis's rule between the ancestor that is kept and the one that was tried. Returns the counter."""
    w, memories = memory.w, m.padded * m.record
    for block in range(m.blocks):
        at = m.records + block * m.record
        score = w[at + memories + _TRIED_SCORE] = w[at + m.states]
        w[at + m.states] = smaller(0.0, score - w[at + memories + _KEPT_SCORE])
    weigh(m, memory, m.records, 0.0)  # the weight is now the chance of a move
    for block in range(m.blocks):
        at = m.records + block * m.record
        counter = uniforms(w, m.spare, 1, counter)
        moves = w[m.spare] < (spread(2.0, w[0]) if always else w[at + m.record - 1])
        at += memories
        w[at + _KEPT] = where(moves, w[at + _TRIED], w[at + _KEPT])
        w[at + _KEPT_SCORE] = where(moves, w[at + _TRIED_SCORE], w[at + _KEPT_SCORE])
    return counter
