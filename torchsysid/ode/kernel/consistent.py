"""Solve a DAE's algebraic equations for its algebraic states, by Newton's method with damping."""

from __future__ import annotations

from typing import Any

from torchsysid.compiler.lanes import (
    Array,
    Lanes,
    Mask,
    Workspace,
    any_of,
    call,
    larger,
    negate,
    spread,
    where,
)
from torchsysid.ode.kernel.layout import JACOBIAN, RATE, Layout
from torchsysid.ode.kernel.linear import factor, solve


def make_consistent(m: Layout, model: Any, w: Workspace, c: Array, t: Lanes, lanes: Mask) -> Mask:
    """Correct ``x`` and its sensitivities in ``lanes``. Returns those of them in which that failed."""
    w[m.t] = t
    w[m.base_time] = t
    searching, failed = lanes, lanes & negate(lanes)
    for _ in range(200):
        swapped = _factor_constraints(m, model, w, c)
        _correction(m, model, w, c, swapped, spread(0.0, t), m.new)
        largest = spread(1e-280, t)
        for i in range(m.n):
            largest = larger(abs(w[m.x + i]), largest)
        close = searching
        for i in range(m.n):
            close &= abs(w[m.new + i]) <= 1e-9 * abs(w[m.x + i]) + 1e-15 * largest
            w[m.along + i] = 1.0 / (abs(w[m.x + i]) + abs(w[m.new + i]) + 1e-15 * largest)

        # A step counts as good when the correction after it is shorter, which no scaling of the equations alters.
        length, damping, trying = _length(m, w, m.new), spread(1.0, t), searching & negate(close)
        for _ in range(40):
            if not any_of(trying):
                break
            _correction(m, model, w, c, swapped, damping, m.error)
            trying &= negate(_length(m, w, m.error) < length)
            damping = where(trying, 0.5 * damping, damping)
        failed |= trying
        searching &= negate(trying)
        for i in range(m.n):
            w[m.x + i] = where(searching, w[m.x + i] - damping * w[m.new + i], w[m.x + i])
        searching &= negate(close)
        if not any_of(searching):
            break

    if m.directions:  # their equations are linear
        swapped = _factor_constraints(m, model, w, c)
        _correction(m, model, w, c, swapped, spread(0.0, t), m.error)
        for i in range(m.n, m.size):
            w[m.x + i] = where(lanes, w[m.x + i] - w[m.error + i], w[m.x + i])
    return failed | searching


def _factor_constraints(m: Layout, model: Any, w: Workspace, c: Array) -> bool:
    """Factor the Jacobian of the algebraic equations, with the identity for the differential states."""
    call(model, JACOBIAN, w, c, 0)
    for i in range(m.n):
        for j in range(m.n):
            either = w[m.mass + i] + w[m.mass + j] > 0.0
            w[m.lu + i * m.n + j] = where(either, 1.0 if i == j else 0.0, w[m.jacobian + i * m.n + j])
    return factor(m, w)


def _correction(
    m: Layout, model: Any, w: Workspace, c: Array, swapped: bool, damping: Lanes, at: int
) -> None:
    """Newton's correction, to be subtracted, at ``x`` less ``damping`` times the one in ``new``."""
    for i in range(m.size):
        w[m.y + i] = w[m.x + i]
    for i in range(m.n):
        w[m.y + i] -= where(damping > 0.0, damping * w[m.new + i], 0.0)
    call(model, RATE, w, c, at)
    for d in range(1 + m.directions):
        block = at + d * m.n
        for i in range(m.n):
            w[block + i] = where(w[m.mass + i] > 0.0, 0.0, w[block + i])
        solve(m, w, swapped, block)


def _length(m: Layout, w: Workspace, at: int) -> Lanes:
    total = spread(0.0, w[m.t])
    for i in range(m.n):
        total += (w[at + i] * w[m.along + i]) * (w[at + i] * w[m.along + i])
    return total
