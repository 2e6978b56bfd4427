"""The compiled engine."""

from __future__ import annotations

import math
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchsysid.compiler.graph import ONE, TRUE, Node, blend, substitute, var
from torchsysid.compiler.native import WIDTH
from torchsysid.compiler.tracing import Lowered, Trace, Tracer, lock
from torchsysid.core.box import Box
from torchsysid.ode.engine import STORED, Engine, Expansion, Work, flag_unless_finite
from torchsysid.ode.launch import launch
from torchsysid.ode.program import Equations, Program, Readout, at_time
from torchsysid.ode.retries import with_regrowth, with_switch
from torchsysid.ode.system import System

#: How many distinct models keep their code in memory.
KEPT = 64
#: From this many free entries on, spare lanes share a candidate's sensitivities.
WORTH_DEALING = 12
_CONSTANTS = ("start constants", "rate constants", "row constants")


class Tracers:
    """Traces a system for measured rows, or for rows that only ask for its outputs."""

    def __init__(self, system: System, local: Tensor, measured: bool) -> None:
        def ones(*shape: int) -> Tensor:
            return torch.ones(shape, dtype=torch.float64, device="cpu")

        self.system, self.measured = system, measured
        state = {"t": ones(), "x": ones(system.n), "u": ones(len(system.degrees))}
        row = state | {"y": ones(system.m), "weight": ones(system.m)} if measured else state
        calls = [
            (system.initial, {"u": state["u"]}),
            (system.rate, state),
            (system.terms if measured else system.outputs, row),
        ]
        self._tracers = [Tracer(*call, local.cpu(), system.free.stand_ins, system.model) for call in calls]  # type: ignore[arg-type]
        self._traces: list[Trace] = []
        self._engine: CompiledEngine | None = None

    def engine(self) -> CompiledEngine:
        """The engine for the model as it is now. May raise ``Unsupported``."""
        with lock:
            # Without an observe method, a row's function is our own and cannot change.
            settled = self._traces[2:] if self.system.declared.observed is not None else []
            traces = [tracer() for tracer in self._tracers[: 3 - len(settled)]] + settled
            if self._engine is None or traces != self._traces:
                self.system.check_state("initial", traces[0].shapes[0])
                self.system.check_state("forward", traces[1].shapes[0])
                self._engine, self._traces = CompiledEngine(self.system, traces, self.measured), traces
            return self._engine


class _Form(NamedTuple):
    """Everything that shapes a model's code."""

    traces: tuple[Trace, ...]
    parameters: int
    directions: int
    degrees: tuple[int, ...]
    algebraic: tuple[int, ...]
    doses: tuple[tuple[int, int], ...]  # a state, and a column of the segments
    measurements: int

    def __hash__(self) -> int:
        return hash(self._key())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Form) and self._key() == other._key()

    def _key(self) -> tuple[object, ...]:
        return (*(trace.structure for trace in self.traces), *self[1:])


class _Programs:
    """The programs of one form, each made when it is first needed."""

    def __init__(self, form: _Form) -> None:
        self.form = form
        self.offsets = dict(
            zip(_CONSTANTS, accumulate((len(t.constants) for t in form.traces), initial=0), strict=False)
        )
        start, rate, row = (
            _checked(trace.lower(name)) for trace, name in zip(form.traces, _CONSTANTS, strict=True)
        )
        now = (var("origin") + var("t"), var("t"), form.degrees)
        self.equations = Equations(
            at_time(start[0], *now),
            at_time(rate[0], *now),
            form.parameters,
            1 + sum(form.degrees) + len(form.degrees) + len(form.doses),
            form.algebraic,
            [(state, var("segment", column)) for state, column in form.doses],
        )
        m = form.measurements
        cells = {
            var(name, k): var("row", 2 + first + k)
            for name, first in (("y", 0), ("weight", m))
            for k in range(m)
        }
        self.row = [
            substitute(at_time(nodes, var("row", 1), var("row", 0), form.degrees), cells) for nodes in row
        ]
        self.made: dict[tuple[str, bool, int], Program] = {}

    def get(self, use: str, implicit: bool, parts: int = 1) -> Program:
        key = (use, implicit, parts)
        if key not in self.made:
            width = 2 + 2 * self.form.measurements
            if use == "rows":
                readout = Readout([node for nodes in self.row for node in nodes], True, width)
            elif use == "expansion":  # a lane with only some of the directions cannot sum their products
                readout = Readout(self.row[0] + self.row[1], parts > 1, width, [ONE, *self.row[2]])
            else:
                readout = Readout(self.row[0], False, width)
            directions = self.form.directions if use in ("gradient", "expansion") else 0
            self.made[key] = Program(self.equations, readout, self.offsets, directions, implicit, parts)
        return self.made[key]


_programs = lru_cache(KEPT)(_Programs)


def _checked(lowered: Lowered) -> list[list[Node]]:
    """The flat outputs, the first of them NaN where a check failed."""
    first, *others = [list(output.flat) for output in lowered.outputs]
    return [
        first if lowered.valid is TRUE else [blend(lowered.valid, node, math.nan) for node in first],
        *others,
    ]


class CompiledEngine(Engine):
    name = "compiled"
    slowness = 0

    def __init__(self, system: System, traces: list[Trace], measured: bool) -> None:
        super().__init__(system)
        free, declared = system.free, system.declared
        doses = tuple((state, system.first_dose + k) for k, state in enumerate(declared.impulses.values()))
        shape = (
            free.index.shape[1],
            free.directions,
            system.degrees,
            declared.algebraic,
            doses,
            system.m * measured,
        )
        self.programs = _programs(_Form(tuple(traces), *shape))
        constants = [value for trace in traces for value in trace.constants]
        self.constants = torch.tensor([*constants, 0.0], dtype=torch.float64, device=free.device)

    def _run(self, use: str, work: Work, rows: int = 0, parts: int = 1) -> tuple[Tensor, Tensor]:
        def attempt(lanes: Work, implicit: bool) -> tuple[Tensor, Tensor]:
            return launch(self.programs.get(use, implicit, parts), self.constants, *lanes, rows)

        algebraic = bool(self.system.declared.algebraic)
        return with_regrowth(lambda lanes: with_switch(attempt, lanes, algebraic), work)

    def _has_spare_lanes(self, work: Work) -> bool:
        return len(work.theta) <= WIDTH // 2 and self.system.free.directions >= WORTH_DEALING

    def _dealt(self, use: str, work: Work, rows: int, values: int) -> tuple[Tensor, Tensor, Tensor]:
        """Give each candidate a whole vector of lanes, and deal its directions out among them.

        Returns the values ``[P, rows, values]``, their slopes ``[P, rows, directions, values]``, and the statuses.
        """
        count, number = len(work.theta), torch.arange(WIDTH).to(work.theta)
        theta = torch.cat([work.theta.repeat_interleave(WIDTH, dim=0), number.repeat(count)[:, None]], dim=1)
        out, status = self._run(
            use, work._replace(theta=theta, job=work.job.repeat_interleave(WIDTH)), rows, WIDTH
        )
        out = out.view(count, WIDTH, rows, -1, values)
        slopes = out[..., 1:, :].permute(0, 2, 3, 1, 4).flatten(2, 3)[:, :, : self.system.free.directions]
        return out[:, 0, :, 0], slopes, status.view(count, WIDTH).amax(dim=1)

    def rows(self, work: Work) -> tuple[Tensor, Tensor]:
        rows = work.longest()
        out, status = self._run("rows", work, rows)
        out = out.view(len(out), rows, sum(map(len, self.programs.row)))
        return out, flag_unless_finite(
            out[..., 0].sum(1), status
        ) if self.programs.form.measurements else status

    def losses(self, work: Work) -> tuple[Tensor, Tensor]:
        out, status = self._run("loss", work)
        return out[:, 0], status

    def gradient(self, work: Work, box: Box) -> Tensor:
        if self.programs.equations.jumps:
            return super().gradient(work, box)
        if self._has_spare_lanes(work):
            _, slopes, status = self._dealt("gradient", work, 1, 1)
            return slopes[:, 0, :, 0].masked_fill(status[:, None] != 0, torch.nan)
        out, status = self._run("gradient", work)
        return out[:, 1:].masked_fill(status[:, None] != 0, torch.nan)

    def expansion(self, work: Work, box: Box) -> Expansion:
        if self.programs.equations.jumps:
            return super().expansion(work, box)
        size, width = self.system.free.directions, 1 + len(self.programs.row[1])
        if self._has_spare_lanes(work) and 0 < work.longest() * width * size < STORED:
            values, slopes, status = self._dealt("expansion", work, work.longest(), width)
            scaled = slopes[..., 1:].transpose(1, 2).flatten(2).cpu().numpy()
            products = torch.from_numpy(
                np.einsum("pik,pjk->pij", scaled, scaled)
            )  # on one thread, for equal bits
            return Expansion(values[..., 0].sum(1), slopes[..., 0].sum(1), products.to(slopes.device), status)
        out, status = self._run("expansion", work)
        curvature = out[:, _unpacking(size, out.device)].view(len(out), size, size)
        return Expansion(out[:, 0], out[:, 1 : 1 + size], curvature, status)


@lru_cache(KEPT)
def _unpacking(size: int, device: torch.device) -> Tensor:
    """Where each entry of the symmetric matrix stands among a lane's sums."""
    axis = torch.arange(size, device=device)
    high, low = torch.maximum(axis[:, None], axis), torch.minimum(axis[:, None], axis)
    return (1 + size + high * (high + 1) // 2 + low).flatten()
