"""Run compiled filters on the CPU, each on one thread."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from itertools import accumulate
from typing import Any

import numpy as np
from torch import Tensor

from torchsysid.compiler import threads
from torchsysid.compiler.elementwise import exp
from torchsysid.compiler.graph import blend, ordered, var
from torchsysid.compiler.native import Routines, load_kernel, workspace
from torchsysid.compiler.routine import Place
from torchsysid.compiler.tracing import lock
from torchsysid.filtering.compiled import backward_kernel, kernel
from torchsysid.filtering.compiled.kernel import POOL, TILE, WIDTH, Layout
from torchsysid.filtering.compiled.program import Program, Stage, routine_of
from torchsysid.filtering.compiled.samplers import normal_pair
from torchsysid.filtering.compiled.traced import Traced, jobs_of, plans_of
from torchsysid.filtering.runs import Request, Runs
from torchsysid.filtering.series import Series

#: A weight below exp(-NEGLIGIBLE) of the largest counts as 0 in sums, where subnormal numbers would be slow.
NEGLIGIBLE = 300


class _Code:
    """A program as machine code, with the kernel's own routines and its part of the workspace."""

    def __init__(self, program: Program) -> None:
        self.record = program.record + 1
        self.top, self.spare, self.pool = range(program.size, program.size + 3)
        places = {
            "top": Place(self.top),
            "pool": Place(self.pool, stride=2),
            "record": Place(0, stride=self.record, moves=True),
        }
        pair = var("pool", 0), var("pool", 1)
        log_weight, weight = var("record", program.states), var("record", program.record)
        relative = log_weight - var("top")
        counts = relative > -NEGLIGIBLE
        weights = {log_weight: relative, weight: blend(counts, exp(blend(counts, relative, 0)), 0)}
        own = [
            routine_of(dict(zip(pair, normal_pair(*pair), strict=True)), places, POOL // 2),
            routine_of(weights, places, TILE),
        ]
        self.routines = Routines([*program.routines, *own], WIDTH)
        starts = accumulate((len(plan) * len(Stage._fields) for plan in program.plans), initial=0)
        stages = [number for plan in program.plans for stage in plan for number in stage]
        self.plans = np.array(
            [*(len(program.plans) + 1 + start for start in starts), *stages], dtype=np.int64
        )
        sizes = [len(ordered(value for *_, value in r.blocks[0].stores)) for r in program.routines]
        #: Rough seconds for one particle and row.
        self.cost = 2e-9 + 3e-11 * max(sum(sizes[stage.routine] for stage in plan) for plan in program.plans)


def run(traced: Traced, series: Series, request: Request) -> Runs:
    """Run the filters of the request."""
    runs = Runs.blank(request, series.offsets, traced.program.states)
    arrays = [plans_of(series), *(tensor.numpy() for tensor in vars(runs).values())]
    filters = _load(kernel.filters, "ints floats floats floats floats float")
    _launch(filters, traced, series, request, runs.summary.shape[1], arrays, request.resample_below)
    return runs


def backward(
    traced: Traced, series: Series, request: Request, history: Tensor, paths: Tensor, tries: int
) -> None:
    """Turn ``paths``, contiguous floats ``[P, rows, particles]``, from the filter's draws into the smoother's."""
    function = _load(backward_kernel.backward, "floats floats int")
    arrays = [history.numpy(), paths.numpy()]
    _launch(function, traced, series, request, paths.shape[1], arrays, tries, sweeps=2 * (1 + tries))


def _launch(
    function: Any,
    traced: Traced,
    series: Series,
    request: Request,
    rows_kept: int,
    own: list[np.ndarray],
    setting: float,
    sweeps: int = 1,
) -> None:
    """Call a kernel for every filter, with the arguments that all take, its ``own`` arrays and a setting."""
    program = traced.program
    with lock:
        if "cpu" not in program.compiled:
            program.compiled["cpu"] = _Code(program)
    code = program.compiled["cpu"]
    m, jobs = _layout(program, code, series, request, rows_kept), jobs_of(series, request.experiments)
    arrays = [np.array(m, dtype=np.int64), code.routines.table, traced.constants, code.plans]
    arrays += [series.table.numpy(), jobs, request.keys, request.local.numpy(), *own]
    arrays = [np.ascontiguousarray(array) for array in arrays]
    addresses = [array.ctypes.data for array in arrays]

    def task(first: int, stop: int, flag: int) -> None:
        w = workspace(m.records + 2 * m.padded * m.record, WIDTH)
        function(first, stop, flag, w.ctypes.data, w.ctypes.data, *addresses, setting)

    seconds = sweeps * len(request.local) * int(jobs[:, 1].sum()) * (1e-7 + request.particles * code.cost)
    if request.keys.size:
        threads.run(task, request.keys.size, seconds, 2 * seconds)


def _layout(program: Program, code: _Code, series: Series, request: Request, rows_kept: int) -> Layout:
    blocks = -(-request.particles // WIDTH)
    return Layout(
        parameters=program.lengths["p"],
        columns=series.table.shape[1],
        states=program.states,
        record=code.record,
        particles=request.particles,
        blocks=blocks,
        padded=-(-blocks // TILE) * TILE,
        experiments=len(request.experiments),
        keep=request.keep,
        rows_kept=rows_kept,
        p=program.places["p"].offset,
        t=program.places["t"].offset,
        top=code.top,
        spare=code.spare,
        pool=code.pool,
        marks=code.pool + POOL,
        records=code.pool + POOL + blocks + 1,
        make_normals=len(program.routines),
        make_weights=len(program.routines) + 1,
    )


@cache
def _load(function: Callable[..., None], own_kinds: str) -> Any:
    def words() -> dict[str, Any]:
        from torchsysid.compiler.simd import reader
        from torchsysid.filtering.compiled.words import WORDS

        return {"read_layout": reader(Layout), **WORDS}

    shared = "int int ints lanes floats ints ints floats ints floats ints ints floats"
    return load_kernel(function, f"{shared} {own_kinds}", words, width=WIDTH)
