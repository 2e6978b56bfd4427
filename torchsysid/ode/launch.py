"""Run a program's lanes on the CPU or on CUDA."""

from __future__ import annotations

import array
from collections.abc import Callable
from functools import cache
from typing import Any

from torch import Tensor

from torchsysid.compiler import threads
from torchsysid.compiler.lanes import Array, Lanes, Workspace, smaller
from torchsysid.compiler.native import WIDTH, Routines, is_on_disk, load_kernel, workspace
from torchsysid.compiler.tracing import lock
from torchsysid.ode.kernel.driver import Tables, integrate
from torchsysid.ode.kernel.layout import Layout, Settings
from torchsysid.ode.program import Program
from torchsysid.ode.schedule import Schedule

#: A small model's step is one long chain of dependent operations. Several vectors side by side fill its gaps,
#: as long as the workspace fits the first-level cache.
WIDE, LONGEST_WIDE = 4 * WIDTH, 128
#: That stepper takes seconds to compile, which a call of fewer lanes does not ask for.
WORTH_WIDE = 2048
#: Fewer lanes than this are solved sooner on the CPU, and need no CUDA kernel to be compiled.
FEWEST_ON_CUDA = 2048
#: The driver sets aside a workspace for every thread that the card can hold, so longer ones stay on the CPU.
LONGEST_ON_CUDA = 2048

# Words of the CPU target alone.
count_from: Callable[[int], Lanes]
read_layout: Callable[[Array], Layout]
read_settings: Callable[[Array], Settings]


def launch(
    program: Program,
    constants: Tensor,
    theta: Tensor,
    job: Tensor,
    schedule: Schedule,
    settings: Settings,
    rows: int,
) -> tuple[Tensor, Tensor]:
    """Solve lane i for ``theta[i]`` and job ``job[i]``, with room for ``rows`` rows if the program stores them.

    Returns the flat output of each lane, and its status as a float.
    """
    m, count = program.layout, len(theta)
    if theta.is_cuda and (count < FEWEST_ON_CUDA or m.length > LONGEST_ON_CUDA):
        out, status = launch(
            program, constants.cpu(), theta.cpu(), job.cpu(), schedule.on_cpu, settings, rows
        )
        return out.to(theta.device), status.to(theta.device)
    width = m.sums or rows * m.values * (1 + m.directions)
    out = theta.new_empty(count, width) if m.sums else theta.new_zeros(count, width)
    status = theta.new_empty(count)
    tensors = (theta.contiguous(), job.double(), schedule.jobs, schedule.rows, schedule.segments, out, status)
    if count and theta.is_cuda:
        from torchsysid.ode.cuda import launch_on_cuda

        launch_on_cuda(program, constants, tensors, settings)
    elif count:
        _launch_on_cpu(program, constants, tensors, settings, schedule.stops)
    return out, status


def _launch_on_cpu(
    program: Program, constants: Tensor, tensors: tuple[Tensor, ...], settings: Settings, stops: int
) -> None:
    m, (count, width) = program.layout, tensors[-2].shape
    suits = count >= 8 * WIDE and m.length <= LONGEST_WIDE and not program.implicit
    lanes = WIDE if suits and (count >= WORTH_WIDE or _has_wide()) else WIDTH
    if f"cpu {lanes}" not in program.compiled:
        with lock:
            made = Routines(program.routines(), lanes), array.array("q", m), _kernel(program.implicit, lanes)
            program.compiled[f"cpu {lanes}"] = made
    routines, layout, kernel = program.compiled[f"cpu {lanes}"]
    numbers = array.array("d", settings)
    arguments: tuple[int, ...] = (
        count,
        layout.buffer_info()[0],
        numbers.buffer_info()[0],
        routines.address,
        constants.data_ptr(),
    )
    arguments += (*[tensor.data_ptr() for tensor in tensors], width)

    def task(first: int, stop: int, flag: int) -> None:
        w = workspace(m.length, lanes)
        kernel(first, stop, flag, w.ctypes.data, *arguments)

    blocks = -(-count // lanes)
    step = blocks * lanes * 2e-9 * (4 + m.size) * (2 + m.n / 2 if program.implicit else 1)
    threads.run(task, blocks, step * (40 + stops), step * (settings.steps + settings.steps_per_stop * stops))


def _blocks(
    first: int,
    stop: int,
    flag: Array,
    w: Workspace,
    count: int,
    layout: Array,
    settings: Array,
    model: Array,
    c: Array,
    theta: Array,
    job: Array,
    jobs: Array,
    rows: Array,
    segments: Array,
    out: Array,
    status: Array,
    out_width: int,
) -> None:
    m, s = read_layout(layout), read_settings(settings)  # noqa: F821
    tables = Tables(theta, job, jobs, rows, segments, out, status, out_width, flag)
    for block in range(first, stop):
        lane = count_from(block * WIDTH)  # noqa: F821
        integrate(m, s, model, w, c, tables, smaller(lane, count - 1), lane < count)


@cache
def _kernel(implicit: bool, lanes: int) -> Any:
    def words() -> dict[str, Any]:
        from torchsysid.compiler.simd import reader

        return {"IMPLICIT": implicit, "read_layout": reader(Layout), "read_settings": reader(Settings)}

    kinds = "int int ints lanes int ints floats ints floats " + "floats " * 7 + "int"
    _has_wide.cache_clear()
    return load_kernel(_blocks, kinds, words, f"implicit={implicit}", lanes)


@cache
def _has_wide() -> bool:
    return is_on_disk(_blocks, "implicit=False", WIDE)
