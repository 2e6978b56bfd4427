"""Keep the compiled engine in step with a model that may change between two calls."""

from __future__ import annotations

from collections.abc import Hashable

import torch
from torch import Tensor

from torchsysid.compiler.trace import Trace
from torchsysid.compiler.tracing import Tracer, lock
from torchsysid.core.as_written import as_written
from torchsysid.ode.compiled import CompiledEngine
from torchsysid.ode.programs import KEPT
from torchsysid.ode.system import System

#: Without an observe method a row's function is our own, and the same for all models with the same outputs.
_own_rows: dict[Hashable, Trace] = {}


class Tracers:
    """Traces a system for measured rows, or for rows that only ask for its outputs."""

    def __init__(self, system: System, measured: bool) -> None:
        def ones(*shape: int) -> Tensor:
            return torch.ones(shape, dtype=torch.float64, device="cpu")

        self.system, self.measured, free = system, measured, system.free
        local = free.local(free.values()[None], free.index.new_zeros(1))[0].cpu()
        state = {"t": ones(), "x": ones(system.n), "u": ones(len(system.degrees))}
        row = state | {"y": ones(system.m), "weight": ones(system.m)} if measured else state
        self._start = Tracer(system.initial, {"u": state["u"]}, local, free.stand_ins, system.model)
        self._rate = Tracer(system.rate, state, local, free.stand_ins, system.model)
        self._row = Tracer(
            system.terms if measured else system.outputs, row, local, free.stand_ins, system.model
        )
        self._traces: list[Trace] = []
        self._engine: CompiledEngine | None = None

    @property
    def used(self) -> bool:
        """Whether they have given an engine before."""
        return self._engine is not None

    def engine(self) -> CompiledEngine:
        """The engine for the model as it is now. May raise ``Unsupported``."""
        with lock, as_written:
            traces = [self._start(), self._rate(), self._traced_row()]
            if self._engine is None or traces != self._traces:
                self.system.check_state("initial", traces[0].shapes[0])
                self.system.check_state("forward", traces[1].shapes[0])
                self._engine, self._traces = CompiledEngine(self.system, traces, self.measured), traces
            return self._engine

    def _traced_row(self) -> Trace:
        system = self.system
        if system.declared.observed is None:
            return self._row()
        key = (
            system.n,
            system.declared.observed,
            len(system.degrees),
            system.free.index.shape[1],
            self.measured,
        )
        if key not in _own_rows:
            if len(_own_rows) >= KEPT:
                _own_rows.clear()
            _own_rows[key] = self._row()
        return _own_rows[key]
