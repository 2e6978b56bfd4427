"""Judge a step by its error estimate, and choose the next."""

from __future__ import annotations

from torchsysid.compiler.lanes import Lanes, Mask, Workspace, larger, rough_power, smaller, spread, where
from torchsysid.ode.kernel.layout import Layout, Settings

#: A state is held to rtol down to this fraction of the largest size that it has had ...
PEAK_FRACTION = 1e-6
#: ... and down to this one if it grows back, since its error then grows with it.
ALL_THE_WAY = 1e-250
#: This far below where it is held to rtol, a state's relative error starts to matter.
UNRESOLVED = 0.01
#: It has grown back once it is this many times as large. Noise and dying oscillations stay below that.
RETURNED = 1e3
#: A state that has only ever been zero is measured against this fraction of the largest state.
UNBORN_FRACTION = 1e-3
#: Rounding noise, as a fraction of the largest state.
NOISE = 1e-15
#: Sensitivities get a tolerance this much wider.
SENSITIVITY_SLACK = 10.0


def absolute_tolerance(s: Settings, peak: Lanes, largest: Lanes, noise: float | Lanes) -> Lanes:
    """The default, which follows each state's own size, so that the units of a model do not matter."""
    own = larger(-s.atol * s.rtol * peak, noise * largest)
    return where(peak > 0.0, own, UNBORN_FRACTION * s.rtol * largest) + 1e-300


def grows_back(s: Settings, x: Lanes, new: Lanes, peak: Lanes, rising: Mask) -> tuple[Mask, Mask]:
    """Whether a state is on its way up from a size at which it was not resolved, and whether it has now returned.

    Both ends must be passed gradually. A state that an input throws up owes nothing to its past.
    """
    low, gradual = (-UNRESOLVED * s.atol) * peak, abs(new - x) < 30.0 * abs(x)
    rising = rising | (gradual & (abs(x) < low) & (low <= abs(new)))
    return rising & (abs(new) < RETURNED * low), rising & gradual & (abs(new) >= RETURNED * low)


def is_held_down(m: Layout, s: Settings, w: Workspace, i: int, h: Lanes) -> Mask:
    """Whether state i is that small and grows faster than an implicit step can follow, which damps it instead."""
    size, pace = abs(w[m.x + i]), w[m.mass + i] * w[m.jacobian + i * m.n + i]
    return (size > 0.0) & (size < (-UNRESOLVED * s.atol) * w[m.peak + i]) & (h * pace > 1.0)


def squared_error(m: Layout, s: Settings, w: Workspace, noise: Lanes) -> Lanes:
    """The mean square of the error over its tolerance: at most 1 for a good step, NaN for a broken one."""
    largest = spread(0.0, noise)
    for i in range(m.n):
        w[m.peak + i] = larger(abs(w[m.x + i]), w[m.peak + i])
        largest = larger(larger(abs(w[m.new + i]), w[m.peak + i]), largest)
    total = 0.0 * largest
    for i in range(m.n):
        floor = (
            absolute_tolerance(s, w[m.peak + i], largest, noise)
            if s.atol < 0.0
            else spread(s.atol + 1e-300, noise)
        )
        ratio = w[m.error + i] / (floor + s.rtol * larger(abs(w[m.x + i]), abs(w[m.new + i])))
        total += ratio * ratio

    # Without this part, a state at rest would let its sensitivities take steps of any length.
    for d in range(m.directions):
        block = m.n * (1 + d)
        widest = spread(0.0, noise)
        for i in range(block, block + m.n):
            w[m.peak + i] = larger(abs(w[m.x + i]), w[m.peak + i])
            widest = larger(w[m.peak + i], widest)
        parameter = abs(w[m.p + d])
        negligible = 10.0 * NOISE * largest / where(parameter > 0.0, parameter, 1.0)
        floor = where(widest > 0.0, negligible + SENSITIVITY_SLACK * s.rtol * UNBORN_FRACTION * widest, 1e300)
        for i in range(block, block + m.n):
            ratio = w[m.error + i] / (
                floor + SENSITIVITY_SLACK * s.rtol * larger(abs(w[m.new + i]), w[m.peak + i])
            )
            total += ratio * ratio * (1.0 / m.directions)
    return total * (1.0 / m.n)


def is_harmless(m: Layout, s: Settings, w: Workspace, squared: Lanes) -> Mask:
    """Whether an error is small beside the state, or the state is only now leaving zero."""
    at_rest = squared < 1e300
    for i in range(m.n):
        at_rest &= w[m.x + i] == 0.0
    return at_rest | (squared * (s.rtol * s.rtol) < 1e-8)


def growth(squared: Lanes) -> Lanes:
    """The factor for the next step. A broken step is cut as far as any."""
    return smaller(0.87 * rough_power(larger(smaller(squared, 1e8), 1e-12), -0.1), 8.0)
