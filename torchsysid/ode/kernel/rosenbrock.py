"""The stiffly accurate Rosenbrock step, for stiff models and DAEs of index 1."""

from __future__ import annotations

from typing import Any

from torchsysid.compiler.lanes import Array, Lanes, Workspace, any_of, call, smaller, spread
from torchsysid.ode.kernel.layout import CURVATURE, FACTOR, JACOBIAN, RATE, SOLVE, Layout
from torchsysid.ode.kernel.linear import SWAP_ABOVE, factor, solve
from torchsysid.ode.kernel.tableaus import RODAS_COUPLING, RODAS_DRIFT, RODAS_GAMMA, RODAS_STAGES, RODAS_TIMES


def rosenbrock_step(m: Layout, model: Any, w: Workspace, c: Array, t: Lanes, h: Lanes, latest: Lanes) -> None:
    """Fill ``new`` and ``error`` for a step of ``h``. The model sees no time beyond ``latest``.

    The sensitivities are the exact derivative of the step. They share its matrix, and need the model's
    second derivatives.
    """
    w[m.base_time] = t
    call(model, JACOBIAN, w, c, 0)
    rate = 1.0 / h
    w[m.gate] = rate * (1.0 / RODAS_GAMMA)
    dense, swapped = not m.sparse, False
    if m.sparse:
        call(model, FACTOR, w, c, m.error)
        dense = any_of(w[m.error] > SWAP_ABOVE)
    if dense:
        for i in range(m.n * m.n):
            w[m.lu + i] = -w[m.jacobian + i]
        for i in range(m.n):
            w[m.lu + i * m.n + i] += w[m.mass + i] * w[m.gate]
        swapped = factor(m, w)

    for stage in range(8):
        k = m.k + stage * m.size
        for i in range(m.size):
            state, coupling = w[m.x + i], spread(0.0, t)
            for j in range(stage):
                state += RODAS_STAGES[stage, j] * w[m.k + j * m.size + i]
                coupling += RODAS_COUPLING[stage, j] * w[m.k + j * m.size + i]
            w[m.y + i] = state
            w[m.new + i] = coupling * rate
        w[m.t] = smaller(t + RODAS_TIMES[stage] * h, latest)
        call(model, RATE, w, c, k)

        elapsed = RODAS_DRIFT[stage] * h
        for i in range(m.n):
            w[k + i] += w[m.mass + i] * w[m.new + i] + elapsed * w[m.drift + i]
        _solve(m, model, w, c, dense, swapped, k)
        if m.directions:
            for i in range(m.n):
                w[m.along + i] = w[k + i]
            w[m.along + m.n] = elapsed
            call(model, CURVATURE, w, c, m.error)
            for d in range(m.directions):
                block = m.n * (1 + d)
                for i in range(m.n):
                    w[k + block + i] += w[m.mass + i] * w[m.new + block + i] + w[m.error + block + i]
                _solve(m, model, w, c, dense, swapped, k + block)

    for i in range(m.size):
        w[m.error + i] = w[m.k + 7 * m.size + i]
        w[m.new + i] = w[m.y + i] + w[m.error + i]


def _solve(m: Layout, model: Any, w: Workspace, c: Array, dense: bool, swapped: bool, at: int) -> None:
    if dense:
        solve(m, w, swapped, at)
    else:
        call(model, SOLVE, w, c, at)
