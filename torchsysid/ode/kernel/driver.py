"""The one loop that takes lanes through their experiments, for either stepper."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from torchsysid.compiler.lanes import (
    Array,
    Lanes,
    Mask,
    Workspace,
    any_of,
    call,
    cancelled,
    fetch,
    gather,
    larger,
    negate,
    rough_power,
    scatter,
    smaller,
    spread,
    where,
)
from torchsysid.ode.kernel.consistent import make_consistent
from torchsysid.ode.kernel.control import (
    ALL_THE_WAY,
    NOISE,
    grows_back,
    growth,
    is_harmless,
    is_held_down,
    squared_error,
)
from torchsysid.ode.kernel.explicit import explicit_step, interpolate, stiffness
from torchsysid.ode.kernel.layout import (
    BREAK,
    DOSE,
    END,
    HELD_DOWN,
    INCONSISTENT,
    JOB_WIDTH,
    LONGEST_STEP,
    MEASURE,
    NOT_FINITE,
    ORIGIN,
    OUT_OF_STEPS,
    RATE,
    REGROWN,
    ROW,
    ROW_STOP,
    SEGMENT,
    SEGMENT_STOP,
    SOLVED,
    START,
    STIFF,
    Layout,
    Settings,
)
from torchsysid.ode.kernel.rosenbrock import rosenbrock_step

#: Which stepper runs. Each target replaces it, and its compiler drops the other stepper.
IMPLICIT = False
#: Whether the explicit stepper notes its steps for a reverse sweep. It leaves its last time in ``base_time``.
RECORDS = False
#: An entry of the tape: the time, the step (0 if rejected), the first and last time that the model may see,
#: and the segment. The state follows.
TAPE_HEAD = 5
#: The model is evaluated this far, relative to the time, inside the two switches that bound a step.
MARGIN = 4e-15


class Tables(NamedTuple):
    """A call's flat arrays. Rows and segments start with their time, and end in one spare entry."""

    theta: Array  # [lanes, parameters]
    job: Array  # [lanes]
    jobs: Array  # [jobs, JOB_WIDTH]
    rows: Array  # [rows + 1, row_width]
    segments: Array  # [segments + 1, segment_width]
    out: Array  # [lanes, out_width]
    status: Array  # [lanes]
    out_width: int
    flag: Array


def integrate(
    m: Layout, s: Settings, model: Any, w: Workspace, c: Array, a: Tables, lane: Lanes, used: Mask
) -> int:
    """Solve the lanes with these numbers, and write ``out`` and ``status`` for those that are ``used``.

    A step ends at every segment of the inputs and every switch of the model. A row at such a time sees the
    new segment and its dose. The explicit stepper interpolates rows and gives up on a stiff lane. The
    implicit one steps onto each row, since interpolation is poor for stiff and algebraic states.
    Returns how many steps were tried.
    """
    job = gather(a.job, lane) * JOB_WIDTH
    row, row_stop = gather(a.jobs, job + ROW), gather(a.jobs, job + ROW_STOP)
    segment, segment_stop = gather(a.jobs, job + SEGMENT), gather(a.jobs, job + SEGMENT_STOP)
    end = gather(a.jobs, job + END)
    longest = gather(a.jobs, job + LONGEST_STEP) if m.timed else end
    budget = s.steps + s.steps_per_stop * (row_stop - row + segment_stop - segment)
    place = lane * a.out_width
    t, stop, steps, strain, h = spread(0.0, lane), end, spread(0.0, lane), spread(0.0, lane), 1e-3 * end
    status = spread(SOLVED, lane)

    w[m.t] = t
    w[m.origin] = gather(a.jobs, job + ORIGIN)
    fetch(w, m.p, m.parameters, a.theta, lane * m.parameters, used)
    fetch(w, m.segment, m.segment_width, a.segments, segment * m.segment_width, used)
    call(model, START, w, c, m.x)
    for i in range(m.size):
        w[m.peak + i] = t
    for i in range(m.n):
        w[m.rising + i] = t
    for i in range(m.sums):
        w[m.total + i] = t
    row_time, segment_time = gather(a.rows, row * m.row_width), t
    alive = used & (row < row_stop)
    fresh, regrown, count = alive, spread(0.0, lane), 0
    # A state that is pure rounding noise would stall the lane, so a slow lane stops resolving noise.
    patience = budget if s.atol == -ALL_THE_WAY else 0.02 * budget

    while any_of(alive) and not cancelled(a.flag):
        margin = MARGIN * (abs(w[m.origin]) + t) + 1e-30 * end if m.breaks else spread(0.0, t)
        if any_of(fresh):
            entering = fresh & (segment_time <= t)
            if any_of(entering):
                fetch(w, m.segment, m.segment_width + 1, a.segments, segment * m.segment_width, entering)
                segment = where(entering, segment + 1.0, segment)
                segment_time = where(segment < segment_stop, w[m.segment + m.segment_width], math.inf)
                w[m.gate] = where(entering, 1.0, 0.0)
                call(model, DOSE, w, c, 0)
            if IMPLICIT and m.algebraic:
                status = where(make_consistent(m, model, w, c, t + margin, fresh), INCONSISTENT, status)
            broken = _restart(m, model, w, c, t + margin, fresh)
            status = where(broken & (status == SOLVED) & (t < end), NOT_FINITE, status)
            alive &= status == SOLVED
            stop = where(fresh, smaller(t + margin + w[m.ahead], smaller(segment_time, end)), stop)

        if IMPLICIT:
            due = alive & (row_time <= t)
            while any_of(due):
                for i in range(m.size):
                    w[m.y + i] = w[m.x + i]
                row, place = _measure(m, model, w, c, a, row, place, due)
                row_time = where(due, w[m.row + m.row_width], row_time)
                alive &= row < row_stop
                due = alive & (row_time <= t)

        # A step reaches its target exactly, and leaves no sliver before it.
        target = smaller(row_time, stop) if IMPLICIT else stop
        shortest = 2e-15 * t + 1e-40 * end
        wanted = larger(smaller(h, longest), shortest)
        arrives = 1.05 * wanted >= target - t
        t_new = where(arrives, target, t + smaller(wanted, 0.5 * (target - t)))
        step = t_new - t
        moving = alive & (t < end)
        accepted = moving
        if any_of(moving):
            latest = larger(stop - 2.0 * margin, t + margin)
            if IMPLICIT:
                rosenbrock_step(m, model, w, c, t + margin, step, latest)
            else:
                explicit_step(m, model, w, c, t + margin, step, latest)
            squared = squared_error(m, s, w, where(steps > patience, NOISE, 0.0))
            # Where the derivative jumps, even the shortest step may miss its tolerance, by a harmless amount.
            cornered = wanted <= shortest
            accepted = moving & (squared <= 1.0)
            if any_of(cornered):
                accepted |= moving & cornered & is_harmless(m, s, w, squared)
            h = step * growth(squared)
            h = where(accepted & (step < wanted), larger(smaller(wanted, 4.0 * h), h), h)
            steps += where(cornered, smaller(0.01 * budget, 100.0), 1.0)
            if RECORDS:
                _record(m, w, a, count, t, where(accepted, step, 0.0), t + margin, latest, segment - 1.0)
            count += 1
            status = where(moving & (steps > budget), OUT_OF_STEPS, status)
            status = where(moving & cornered & negate(accepted), NOT_FINITE, status)
            if not IMPLICIT and not m.persists and count >= 16 and count % 4 == 0:
                # At a tight tolerance, a fast decay limits the step well before it threatens stability.
                limit = smaller(600.0 * rough_power(spread(s.rtol, t), 0.4), 2.0)
                strain = where(accepted, where(stiffness(m, w) > limit, strain + 1.0, 0.5 * strain), strain)
                stops = row_stop - row + segment_stop - segment
                costly = end - t > h * (40.0 + 2.0 * stops) * (3.0 + 0.2 * m.n)
                status = where(moving & (strain > 3.0) & costly, STIFF, status)
            if not IMPLICIT:
                status = where((status == OUT_OF_STEPS) & (strain > 0.1), STIFF, status)
            alive &= status == SOLVED

        if not IMPLICIT:
            due = alive & ((row_time <= t) | (accepted & (row_time < t_new)))
            while any_of(due):
                interpolate(m, w, step, (row_time - t) / step)
                row, place = _measure(m, model, w, c, a, row, place, due)
                row_time = where(due, w[m.row + m.row_width], row_time)
                alive &= row < row_stop
                due = alive & ((row_time <= t) | (accepted & (row_time < t_new)))

        for i in range(m.n):
            rising, back = grows_back(s, w[m.x + i], w[m.new + i], w[m.peak + i], w[m.rising + i] > 0.0)
            w[m.rising + i] = where(accepted, where(rising, 1.0, 0.0), w[m.rising + i])
            regrown = where(accepted & back, larger(regrown, 1.0 * REGROWN), regrown)
            if IMPLICIT:
                regrown = where(accepted & is_held_down(m, s, w, i, step), HELD_DOWN, regrown)
        for i in range(m.size):
            w[m.x + i] = where(accepted, w[m.new + i], w[m.x + i])
            if not IMPLICIT:
                w[m.k + i] = where(accepted, w[m.k + 6 * m.size + i], w[m.k + i])
        t = where(accepted, t_new, t)
        fresh = alive & accepted & (t >= stop)

    if RECORDS:
        w[m.base_time] = t
    for i in range(m.sums):
        scatter(a.out, place + i, w[m.total + i], used)
    scatter(a.status, lane, where(status == STIFF, status, status + regrown), used)
    return count


def _record(
    m: Layout,
    w: Workspace,
    a: Any,
    count: int,
    t: Lanes,
    step: Lanes,
    earliest: Lanes,
    latest: Lanes,
    segment: Lanes,
) -> None:
    """Write entry ``count`` of ``a.tape``, if that is within its ``a.capacity``."""
    if count < a.capacity:
        at = count * (TAPE_HEAD + m.n)
        a.tape[at], a.tape[at + 1], a.tape[at + 2], a.tape[at + 3] = t, step, earliest, latest
        a.tape[at + 4] = segment
        for i in range(m.n):
            a.tape[at + TAPE_HEAD + i] = w[m.x + i]


def _restart(m: Layout, model: Any, w: Workspace, c: Array, t: Lanes, fresh: Mask) -> Mask:
    """Look ahead for switches, and take the derivative anew. Returns the fresh lanes where it is not finite."""
    w[m.t] = t
    for i in range(m.size):
        w[m.y + i] = w[m.x + i]
    call(model, BREAK, w, c, 0)
    call(model, RATE, w, c, m.error)
    check = spread(0.0, t)
    for i in range(m.size):
        w[m.k + i] = where(fresh, w[m.error + i], w[m.k + i])
        check += 0.0 * w[m.error + i] + 0.0 * w[m.x + i]
    return fresh & negate(check == 0.0)


def _measure(
    m: Layout, model: Any, w: Workspace, c: Array, a: Tables, row: Lanes, place: Lanes, due: Mask
) -> tuple[Lanes, Lanes]:
    """Store or sum the values of each due lane's row at the state ``y``. Returns its next row and place."""
    fetch(w, m.row, m.row_width + 1, a.rows, row * m.row_width, due)
    call(model, MEASURE, w, c, 0)
    row = where(due, row + 1.0, row)
    if not m.sums:
        width = m.values * (1 + m.directions)
        for i in range(width):
            scatter(a.out, place + i, w[m.out + i], due)
        return row, where(due, place + width, place)

    for d in range(1 + m.directions):
        w[m.total + d] += where(due, w[m.out + d * m.values], 0.0)
    if m.values > 1:
        at = m.total + 1 + m.directions
        for d in range(1, 1 + m.directions):
            for e in range(1, 1 + d):
                product = spread(0.0, row)
                for i in range(1, m.values):
                    product += w[m.out + d * m.values + i] * w[m.out + e * m.values + i]
                w[at] += where(due, product, 0.0)
                at += 1
    return row, place
