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
    gather,
    scatter,
    smaller,
    spread,
    where,
)
from torchsysid.compiler.native import WIDTH
from torchsysid.ode.kernel.driver import TAPE_HEAD, integrate
from torchsysid.ode.kernel.explicit import dense_weight, explicit_step
from torchsysid.ode.kernel.layout import RATE, Layout, Settings
from torchsysid.ode.kernel.tableaus import TSIT_STAGES, TSIT_TIMES

# The routines beside RATE. The two gradients put the state's part in ``error``, and add the parameters' part
# to their sums in the lanes where ``gate`` is 1. The last three are the graphs of ``jumps``.
PULL = 0  # the gradient of the derivative times the weights at ``at``
FIND = 2  # the switches that were crossed between x at ``base_time`` and y -> held
HELD = 3  # the derivative with the held switches as they were at x -> at
JUMP = 4  # the gradient of the jumps, from f- in ``k``


class Sweep(NamedTuple):
    """Sizes, and offsets into the sweep's workspace beyond those of its ``Layout``."""

    switches: int
    results: int  # the states and the lanes' own values
    weights: int  # for the derivative at each stage
    later: int  # the state at the start of the next step
    held: int
    change: int
    adjoint: int  # followed by the sums for the lanes' own values, and then by those for the shared ones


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
    settings: Array,
    count: int,
    times: int,
    c: Array,
    theta: Array,
    job: Array,
    jobs: Array,
    rows: Array,
    segments: Array,
    given: Array,
    out: Array,
    status: Array,
) -> None:
    """Solve blocks of lanes in ``w`` and sweep back in ``v``. ``given`` is ``[times, count, n]``.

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
        for i in range(m.parameters):
            v[m.p + i] = w[forward.p + i]
        _sweep_back(m, r, model, v, c, a, steps, spread(times - 1, lane), given, lane * m.n, count * m.n)
        for i in range(r.results):
            scatter(out, lane * r.results + i, v[r.adjoint + i], used)


def _sweep_back(
    m: Layout,
    r: Sweep,
    model: Any,
    v: Workspace,
    c: Array,
    a: Taped,
    steps: int,
    row: Lanes,
    given: Array,
    place: Lanes,
    stride: int,
) -> None:
    for i in range(r.results):
        v[r.adjoint + i] = spread(0.0, row)
    later_time, row_time = spread(-1.0, row), gather(a.rows, row)
    for entry in range(steps - 1, -1, -1):
        at = entry * (TAPE_HEAD + m.n)
        t, h, earliest, latest = a.tape[at], a.tape[at + 1], a.tape[at + 2], a.tape[at + 3]
        active = h > 0.0
        if not any_of(active):
            continue
        for i in range(m.n):
            v[m.x + i] = a.tape[at + TAPE_HEAD + i]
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
        v[m.gate] = where(active, 1.0, 0.0)
        due = active & (row > 0.0) & (row_time >= t)
        interpolated = any_of(due)
        while any_of(due):
            _inject(m, r, v, given, row * stride + place, h, where(due, (row_time - t) / h, 0.0), due)
            row = where(due, row - 1.0, row)
            row_time = gather(a.rows, row)
            due &= (row > 0.0) & (row_time >= t)
        # Only an interpolated row reads the last stage.
        for stage in range(6 if interpolated else 5, -1, -1):
            _pull_stage(
                m, r, model, v, c, smaller(earliest + TSIT_TIMES[stage] * h, latest), h, stage, active
            )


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


def _inject(
    m: Layout, r: Sweep, v: Workspace, given: Array, place: Lanes, h: Lanes, fraction: Lanes, due: Mask
) -> None:
    """Take in the gradient for a row that was interpolated at this fraction of the step."""
    for i in range(m.n):
        v[m.error + i] = where(due, gather(given, place + i), 0.0)
        v[r.adjoint + i] += v[m.error + i]
    for j in range(7):
        weight = h * dense_weight(j, fraction)
        for i in range(m.n):
            v[r.weights + j * m.n + i] += weight * v[m.error + i]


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
