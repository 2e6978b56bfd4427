"""The steppers on CUDA, one thread a lane."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor

from torchsysid.compiler.cache import sources_hash
from torchsysid.compiler.cuda import CudaKernel, for_cuda, routines_source
from torchsysid.compiler.lanes import Array
from torchsysid.compiler.tracing import lock
from torchsysid.ode.kernel.driver import Tables, integrate
from torchsysid.ode.kernel.layout import Layout, Settings
from torchsysid.ode.program import Program

THREADS = 128
KINDS = "int int " + "float " * 4 + "floats " * 8

# Set for each program. With its layout known, the compiler unrolls the loops and keeps the workspace in registers.
cuda: Any
LAYOUT: Layout
LENGTH: int


def kernel_of(program: Program) -> Callable[..., None]:
    """The program's kernel, for ``cuda.jit`` or ``compile_ptx``."""
    words = {"IMPLICIT": program.implicit, "LAYOUT": program.layout, "LENGTH": program.layout.length}
    return for_cuda(_thread, routines_source(program.routines()), words)


def launch_on_cuda(
    program: Program, constants: Tensor, tensors: tuple[Tensor, ...], settings: Settings
) -> None:
    """``tensors`` are those of ``Tables``, from ``theta`` to ``status``."""
    device, (count, width) = constants.device, tensors[-2].shape
    with lock:
        if str(device) not in program.compiled:
            source = routines_source(program.routines())
            recipe = f"{sources_hash(__name__)} {program.implicit} {program.layout} {source}"
            program.compiled[str(device)] = CudaKernel(lambda: kernel_of(program), KINDS, recipe, device)
    program.compiled[str(device)](-(-count // THREADS), THREADS, count, width, *settings, constants, *tensors)


def _thread(
    count: int,
    out_width: int,
    rtol: float,
    atol: float,
    steps: float,
    steps_per_stop: float,
    c: Array,
    theta: Array,
    job: Array,
    jobs: Array,
    rows: Array,
    segments: Array,
    out: Array,
    status: Array,
) -> None:
    w = cuda.local.array(LENGTH, np.float64)  # noqa: F821
    m, lane = LAYOUT, cuda.grid(1)  # noqa: F821
    if lane < count:
        for i in range(m.drift, m.lu):  # the routines write only the nonzeros of the Jacobian
            w[i] = 0.0
        tables = Tables(theta, job, jobs, rows, segments, out, status, out_width, 0)
        integrate(
            m, Settings(rtol, atol, steps, steps_per_stop), 0, w, c, tables, np.float64(lane), lane < count
        )
