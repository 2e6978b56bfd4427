"""Run compiled filters on CUDA, many at once."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from torchsysid.compiler.cache import sources_hash
from torchsysid.compiler.cuda import CudaKernel, for_cuda, routines_source
from torchsysid.compiler.graph import var
from torchsysid.compiler.lanes import call, retarget
from torchsysid.compiler.routine import Place
from torchsysid.compiler.tracing import lock
from torchsysid.filtering.compiled import cuda_kernel
from torchsysid.filtering.compiled.cuda_kernel import KINDS, MOST_THREADS, Shape
from torchsysid.filtering.compiled.program import PLANS, Program, routine_of
from torchsysid.filtering.compiled.samplers import normal_pair
from torchsysid.filtering.compiled.traced import Traced, jobs_of, plans_of
from torchsysid.filtering.runs import Request, Runs
from torchsysid.filtering.series import Series

#: Particles that a thread should have at least, so that its share of the block's sums stays small.
FOR_A_THREAD = 6
#: Floats of particles in one launch. It bounds the memory.
AT_ONCE = 2**26


def kernel_of(program: Program) -> Callable[..., None]:
    """The program's kernel, for ``cuda.jit`` or ``compile_ptx``."""
    shape, routines, stages = _sources(program)
    scope: dict[str, Any] = {"call": call, "normal": cuda_kernel.normal, "uniform": cuda_kernel.uniform}
    scope["__name__"] = __name__
    exec(stages, scope)  # it holds numbers and names of ours alone
    kernel = retarget(
        cuda_kernel.filters, {"advance": scope["advance"], "call": call}, lambda function: function
    )
    return for_cuda(kernel, routines, {"SHAPE": shape, "LENGTH": shape.at + shape.record})


def run(traced: Traced, series: Series, request: Request) -> Runs:
    program, device, particles = traced.program, request.local.device, request.particles
    with lock:
        if str(device) not in program.compiled:
            recipe = f"{sources_hash(__name__)} {_sources(program)}"
            program.compiled[str(device)] = CudaKernel(lambda: kernel_of(program), KINDS, recipe, device)
    runs = Runs.blank(request, series.offsets, program.states)
    count, size = request.keys.size, 2 * program.record * particles
    blocks = max(1, min(count, AT_ONCE // size))
    threads = min(MOST_THREADS, max(32, 1 << max(0, (particles // FOR_A_THREAD).bit_length() - 1)))
    arrays = (
        traced.constants,
        series.table,
        plans_of(series),
        jobs_of(series, request.experiments),
        request.keys,
    )
    tensors = [request.local.new_empty(blocks * size), *(torch.as_tensor(a, device=device) for a in arrays)]
    tensors = [tensor.contiguous() for tensor in (*tensors, request.local, *vars(runs).values())]
    settings = (
        particles,
        len(request.experiments),
        request.keep,
        runs.summary.shape[1],
        request.resample_below,
    )
    for first in range(0, count, blocks):
        program.compiled[str(device)](min(blocks, count - first), threads, first, *settings, *tensors)
    return runs


def _sources(program: Program) -> tuple[Shape, str, str]:
    """The program's shape, its routines, and its stages unrolled, so that every place is a constant."""
    shape = Shape(
        parameters=program.lengths["p"],
        columns=program.lengths["y"] + program.lengths["u"],
        states=program.states,
        record=program.record,
        auxiliary=int(program.auxiliary),
        p=program.places["p"].offset,
        t=program.places["t"].offset,
        pair=program.size,
        at=program.size + 3,
        make_normals=len(program.routines),
    )
    pair = var("pair", 0), var("pair", 1)
    normals = routine_of(dict(zip(pair, normal_pair(*pair), strict=True)), {"pair": Place(shape.pair)})
    lines = ["def advance(plan, w, c, counter):"]
    for piece in filter(program.stages.get, ("start", "move", "guide", "weigh", "foresee")):
        lines.append(
            f"    if {' or '.join(f'plan == {k}' for k, plan in enumerate(PLANS) if piece in plan)}:"
        )
        for stage in program.stages[piece]:
            body = [f"w[{stage.normal_at + k}] = normal(w, c, counter)" for k in range(stage.normals)]
            body += [f"w[{stage.uniform_at + k}] = uniform(counter)" for k in range(stage.uniforms)]
            body.append(f"call(0, {stage.routine}, w, c, {shape.at})")
            if stage.pending >= 0:
                body = [f"while w[{stage.pending}] > 0.0:", *(f"    {line}" for line in body)]
            lines += [f"        {line}" for line in body]
    return shape, routines_source([*program.routines, normals]), "\n".join(lines)
