"""The explicit Runge-Kutta step. ``k`` holds the derivative at each stage, and starts with the one at x."""

from __future__ import annotations

from typing import Any

from torchsysid.compiler.lanes import Array, Lanes, Workspace, call, smaller, spread, where
from torchsysid.ode.kernel.control import PEAK_FRACTION, SENSITIVITY_SLACK
from torchsysid.ode.kernel.layout import RATE, Layout
from torchsysid.ode.kernel.tableaus import TSIT_DENSE, TSIT_ERROR, TSIT_STAGES, TSIT_TIMES


def explicit_step(m: Layout, model: Any, w: Workspace, c: Array, t: Lanes, h: Lanes, latest: Lanes) -> None:
    """Fill ``new`` and ``error`` for a step of ``h``. The model sees no time beyond ``latest``."""
    # One call for each stage, so that the compiler knows its coefficients.
    _stage(m, model, w, c, t, h, latest, 1)
    _stage(m, model, w, c, t, h, latest, 2)
    _stage(m, model, w, c, t, h, latest, 3)
    _stage(m, model, w, c, t, h, latest, 4)
    _stage(m, model, w, c, t, h, latest, 5)
    _stage(m, model, w, c, t, h, latest, 6)
    for i in range(m.size):
        error = TSIT_ERROR[0] * w[m.k + i]
        for j in range(1, 7):
            error += TSIT_ERROR[j] * w[m.k + j * m.size + i]
        w[m.error + i] = h * error
        w[m.new + i] = w[m.y + i]


def _stage(
    m: Layout, model: Any, w: Workspace, c: Array, t: Lanes, h: Lanes, latest: Lanes, stage: int
) -> None:
    for i in range(m.size):
        slope = TSIT_STAGES[stage, 0] * w[m.k + i]
        for j in range(1, stage):
            slope += TSIT_STAGES[stage, j] * w[m.k + j * m.size + i]
        w[m.y + i] = w[m.x + i] + h * slope
    w[m.t] = smaller(t + TSIT_TIMES[stage] * h, latest)
    call(model, RATE, w, c, m.k + stage * m.size)


def interpolate(m: Layout, w: Workspace, h: Lanes, fraction: Lanes) -> None:
    """Put the state at a fraction of the last step into ``y``. At fraction 0 the step may have failed."""
    weights = (
        dense_weight(0, fraction),
        dense_weight(1, fraction),
        dense_weight(2, fraction),
        dense_weight(3, fraction),
        dense_weight(4, fraction),
        dense_weight(5, fraction),
        dense_weight(6, fraction),
    )
    for i in range(m.size):
        slope = weights[0] * w[m.k + i]
        for j in range(1, 7):
            slope += weights[j] * w[m.k + j * m.size + i]
        w[m.y + i] = where(fraction > 0.0, w[m.x + i] + h * slope, w[m.x + i])


def dense_weight(j: int, f: Lanes) -> Lanes:
    return f * (TSIT_DENSE[j, 0] + f * (TSIT_DENSE[j, 1] + f * (TSIT_DENSE[j, 2] + f * TSIT_DENSE[j, 3])))


def stiffness(m: Layout, w: Workspace) -> Lanes:
    """The square of h times the fastest rate of the model, from the two stages at the step's end.

    The method is stable up to about 12.
    """
    rates = spread(0.0, w[m.t])
    states = spread(1e-300, rates)
    for i in range(m.size):
        apart = spread(0.0, rates)
        for j in range(6):
            apart += (TSIT_STAGES[6, j] - TSIT_STAGES[5, j]) * w[m.k + j * m.size + i]
        # Weighted as errors are, or a fast mode that has decayed to its tolerance would not show.
        size = abs(w[m.x + i]) + (PEAK_FRACTION if i < m.n else SENSITIVITY_SLACK) * w[m.peak + i]
        weight = where(size > 0.0, 1.0 / size, 0.0)
        change = (w[m.k + 6 * m.size + i] - w[m.k + 5 * m.size + i]) * weight
        rates += change * change
        states += (apart * weight) * (apart * weight)
    return rates / states
