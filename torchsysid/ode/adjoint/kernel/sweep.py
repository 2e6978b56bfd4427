"""The exact adjoint of the explicit stepper's steps, which are taken again from the tape, last first."""

from __future__ import annotations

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
    scatter,
    smaller,
    spread,
    where,
)
from torchsysid.compiler.native import WIDTH
from torchsysid.ode.kernel.driver import TAPE_HEAD, integrate
from torchsysid.ode.kernel.explicit import dense_weight, explicit_step, interpolate
from torchsysid.ode.kernel.layout import JOB_WIDTH, RATE, ROW, ROW_STOP, SEGMENT, Layout, Settings
from torchsysid.ode.kernel.tableaus import TSIT_STAGES, TSIT_TIMES

# The routines beside RATE. Those for a gradient put the state's part in ``error``, and add the parameters' part
# to their sums in the lanes where ``gate`` is 1. The last three are the graphs of ``jumps``.
PULL = 0  # the gradient of the derivative times the weights at ``at``
PULL_ROW = 2  # the gradient of the loss of ``row``
PULL_START = 3  # the gradient of the first state times the weights at ``at``
FIND = 4  # the switches that were crossed between x at ``base_time`` and y -> held
HELD = 5  # the derivative with the held switches as they were at x -> at
JUMP = 6  # the gradient of the jumps, from f- in ``k``


class Sweep(NamedTuple):
    """Sizes, and offsets into the sweep's workspace beyond those of its ``Layout``."""

    switches: int
    results: int  # the sums that each lane gives out
    weights: int  # for the derivative at each stage
    later: int  # the state at the start of the next step
    held: int
    change: int
    adjoint: int
    sums: int  # the results, and then those that all lanes share


class Rows(NamedTuple):
    """Each lane's rows from ``first`` on: their times, and the cells that their loss reads."""

    first: Lanes
    times: Array
    time_stride: int
    cells: Array
    place: Lanes
    cell_stride: int


class Taped(NamedTuple):
    """The driver's ``Tables``, and its tape."""

    theta: Array
    job: Array
    jobs: Array
    rows: Array
    segments: Array
    out: Array
    status: Array
    out_width: int
    flag: Array
    tape: Workspace
    capacity: int


# Words of the CPU target.
count_from: Any
read_layout: Any
read_settings: Any
read_sweep: Any


def blocks(
    first: int,
    stop: int,
    flag: Array,
    w: Workspace,
    v: Workspace,
    tape: Workspace,
    capacity: int,
    needed: Array,
    probe_layout: Array,
    probe: Array,
    layout: Array,
    sweep: Array,
    model: Array,
    count: int,
    by_row: int,
    by_lane: int,
    settings: Array,
    c: Array,
    theta: Array,
    job: Array,
    cells: Array,
    out: Array,
    status: Array,
    jobs: Array,
    jobs_back: Array,
    rows: Array,
    segments: Array,
) -> None:
    """Solve blocks of lanes in ``w``, and sweep back in ``v`` over the rows of ``jobs_back``.

    If the tape is too short, it stops and writes the length that it ``needed``.
    """
    forward: Layout = read_layout(probe_layout)  # noqa: F821
    m: Layout = read_layout(layout)  # noqa: F821
    s: Settings = read_settings(settings)  # noqa: F821
    r: Sweep = read_sweep(sweep)  # noqa: F821
    a: Any = Taped(theta, job, jobs, rows, segments, out, status, 0, flag, tape, capacity)
    for block in range(first, stop):
        lane = count_from(block * WIDTH)  # noqa: F821
        used, lane = lane < count, smaller(lane, count - 1)
        steps = integrate(forward, s, probe, w, c, a, lane, used)
        if cancelled(flag) or any_of(gather(status, lane) > 0.0):
            continue
        if steps > capacity:
            needed[0] = steps
            return
        v[m.origin] = w[forward.origin]
        for i in range(m.parameters + m.segment_width):
            v[m.p + i] = w[forward.p + i]
        for i in range(m.n):
            v[m.x + i] = w[forward.x + i]
        at = gather(job, lane) * JOB_WIDTH
        table = Rows(gather(jobs_back, at + ROW), rows, forward.row_width, cells, lane * by_lane, by_row)
        last = where(used, gather(jobs_back, at + ROW_STOP), 0.0) - 1.0
        _sweep_back(m, r, model, v, c, a, steps, table, last, w[forward.base_time])

        fetch(v, m.segment, m.segment_width, segments, gather(jobs, at + SEGMENT) * m.segment_width, used)
        v[m.t], v[m.gate] = spread(0.0, lane), where(used, 1.0, 0.0)
        call(model, PULL_START, v, c, r.adjoint)
        for i in range(r.results):
            scatter(out, lane * r.results + i, v[r.sums + i], used)


def _sweep_back(
    m: Layout,
    r: Sweep,
    model: Any,
    v: Workspace,
    c: Array,
    a: Taped,
    steps: int,
    rows: Rows,
    row: Lanes,
    end: Lanes,
) -> None:
    """From the last ``row``, and the state and the segment that ``v`` has for the time ``end``."""
    for i in range(m.n + r.results):
        v[r.adjoint + i] = spread(0.0, row)
    row = _take_rows(m, r, model, v, c, rows, row, end, spread(1.0, row), row >= 0.0)
    later_time = spread(-1.0, row)
    for entry in range(steps - 1, -1, -1):
        at = entry * (TAPE_HEAD + m.n)
        t, h, earliest, latest = a.tape[at], a.tape[at + 1], a.tape[at + 2], a.tape[at + 3]
        active = h > 0.0
        if not any_of(active):
            continue
        for i in range(m.n):
            v[m.x + i] = a.tape[at + TAPE_HEAD + i]
        if m.segment_width > 1:
            fetch(v, m.segment, m.segment_width, a.segments, a.tape[at + 4] * m.segment_width, active)
        if r.switches:
            _cross(m, r, model, v, c, t, earliest, later_time, active)
            later_time = where(active, earliest, later_time)

        v[m.t] = earliest
        for i in range(m.n):
            v[m.y + i] = v[m.x + i]
        call(model, RATE, v, c, m.k)
        explicit_step(m, model, v, c, earliest, h, latest)

        for j in range(7):
            for i in range(m.n):
                v[r.weights + j * m.n + i] = (h * TSIT_STAGES[6, j]) * v[r.adjoint + i]
        before = row
        row = _take_rows(m, r, model, v, c, rows, row, t, h, active)
        v[m.gate] = where(active, 1.0, 0.0)
        # Only an interpolated row reads the last stage.
        for stage in range(6 if any_of(row < before) else 5, -1, -1):
            _pull_stage(
                m, r, model, v, c, smaller(earliest + TSIT_TIMES[stage] * h, latest), h, stage, active
            )


def _take_rows(
    m: Layout,
    r: Sweep,
    model: Any,
    v: Workspace,
    c: Array,
    rows: Rows,
    row: Lanes,
    t: Lanes,
    h: Lanes,
    due: Mask,
) -> Lanes:
    """Take in the gradients of the rows that were interpolated in the step from ``t``. Returns the row before."""
    while True:
        time = gather(rows.times, larger(row, 0.0) * rows.time_stride)
        due &= (row >= rows.first) & (time >= t)
        if not any_of(due):
            return row
        fraction = where(due, (time - t) / h, 0.0)
        interpolate(m, v, h, fraction)
        fetch(v, m.row, m.row_width, rows.cells, row * rows.cell_stride + rows.place, due)
        v[m.gate] = where(due, 1.0, 0.0)
        call(model, PULL_ROW, v, c, 0)
        for i in range(m.n):
            v[m.error + i] = where(due, v[m.error + i], 0.0)
            v[r.adjoint + i] += v[m.error + i]
        for j in range(7):
            weight = h * dense_weight(j, fraction)
            for i in range(m.n):
                v[r.weights + j * m.n + i] += weight * v[m.error + i]
        row = where(due, row - 1.0, row)


def _cross(
    m: Layout,
    r: Sweep,
    model: Any,
    v: Workspace,
    c: Array,
    t: Lanes,
    earliest: Lanes,
    later_time: Lanes,
    active: Mask,
) -> None:
    """Add the jumps between this step's start and the next one's."""
    inner = active & (later_time >= 0.0)
    v[m.t], v[m.base_time], v[m.ahead], v[m.gate] = later_time, earliest, t, where(inner, 1.0, 0.0)
    for i in range(m.n):
        v[m.y + i] = v[r.later + i]
        v[r.later + i] = where(active, v[m.x + i], v[r.later + i])
    call(model, FIND, v, c, 0)
    crossed = spread(0.0, t)
    for k in range(r.switches):
        v[r.held + k] *= v[m.gate]
        v[r.change + k] = spread(0.0, t)
        crossed += v[r.held + k]
    if not any_of(crossed > 0.0):
        return

    # Switches that were crossed together are let go one at a time.
    call(model, HELD, v, c, m.k)
    for i in range(m.n):
        v[m.new + i] = v[m.k + i]
    for k in range(r.switches):
        if any_of(v[r.held + k] > 0.0):
            v[r.held + k] = spread(0.0, t)
            call(model, HELD, v, c, m.error)
            for i in range(m.n):
                v[r.change + k] += v[r.adjoint + i] * (v[m.error + i] - v[m.new + i])
                v[m.new + i] = v[m.error + i]
    call(model, JUMP, v, c, 0)
    for i in range(m.n):
        v[r.adjoint + i] += where(inner, v[m.error + i], 0.0)


def _pull_stage(
    m: Layout, r: Sweep, model: Any, v: Workspace, c: Array, t: Lanes, h: Lanes, stage: int, active: Mask
) -> None:
    """Pass one stage's weights on to the step's start and to the earlier stages."""
    v[m.t] = t
    for i in range(m.n):
        slope = spread(0.0, t)
        for j in range(stage):
            slope += TSIT_STAGES[stage, j] * v[m.k + j * m.n + i]
        v[m.y + i] = v[m.x + i] + h * slope
    call(model, PULL, v, c, r.weights + stage * m.n)
    for i in range(m.n):
        pulled = where(active, v[m.error + i], 0.0)
        v[r.adjoint + i] += pulled
        for j in range(stage):
            v[r.weights + j * m.n + i] += TSIT_STAGES[stage, j] * (h * pulled)
