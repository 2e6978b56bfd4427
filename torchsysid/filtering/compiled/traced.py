"""Trace a model's step, and find its program."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from torchsysid.compiler.errors import Unsupported
from torchsysid.compiler.trace import Path, Trace
from torchsysid.compiler.tracing import Tracer, lock
from torchsysid.core.free import FreeParameters
from torchsysid.filtering.compiled.program import GUIDED, Program
from torchsysid.filtering.drawing import Drawing
from torchsysid.filtering.foreign import varies
from torchsysid.filtering.series import Series
from torchsysid.filtering.step import Piece, Step
from torchsysid.models.state_space import StateSpace

_known: weakref.WeakKeyDictionary[StateSpace, dict[type[Step], Traced]] = weakref.WeakKeyDictionary()
_scratch = torch.Generator()  # a trace's draws are thrown away


class Traced:
    """A model as it was when traced: its ``step``, its ``program``, and the ``constants`` that this reads."""

    def __init__(self, model: StateSpace, free: FreeParameters, series: Series, kind: type[Step]) -> None:
        self.signature = FreeParameters.signature(model), series.declared
        self.step = step = kind(model, free, series)
        declared = series.declared
        lengths = {"p": free.index.shape[1], "y": len(declared.outputs), "u": len(declared.inputs)}
        p, y, u = (torch.ones(length, dtype=torch.float64, device="cpu") for length in lengths.values())
        inputs = {"t": p.new_ones((), dtype=torch.int64), "y": y, "u": u}
        inputs["x"], pieces = step.blank() + 1, step.pieces()
        self._tracers = [
            Tracer(_drawing(piece), inputs, p, free.stand_ins, step.model, random=True)
            for piece in pieces.values()
        ]
        traces: list[Trace] = []

        def trace_every_branch() -> None:
            traces[:] = [tracer() for tracer in self._tracers]

        def repeats_itself() -> bool:
            return all(tracer().same_as(trace) for tracer, trace in zip(self._tracers, traces, strict=True))

        if step.foreign.used_by(trace_every_branch) or varies(repeats_itself):
            raise Unsupported("random numbers that do not come from torch")
        self.constants = np.array([*(value for trace in traces for value in trace.constants), 0.0])
        self.program = _program(
            tuple((name, t.structure, len(t.constants)) for name, t in zip(pieces, traces, strict=True)),
            (*lengths.items(), ("x", inputs["x"].numel())),
        )

    @classmethod
    def of(cls, model: StateSpace, free: FreeParameters, series: Series, kind: type[Step] = Step) -> Traced:
        """The model as it is now. May raise ``Unsupported``."""
        with lock, torch.inference_mode(False), torch.no_grad():
            known = _known.setdefault(model, {}).get(kind)
            if (
                known is None
                or known.signature != (FreeParameters.signature(model), series.declared)
                or not all(tracer.is_current() for tracer in known._tracers)
            ):
                known = _known[model][kind] = cls(model, free, series, kind)
            return known


def plans_of(series: Series) -> np.ndarray:
    """``[rows, 2]``: the number of each row's plan, and whether a lookahead comes before it."""
    later = np.ones_like(series.empty)
    later[series.offsets[:-1]] = False
    informed, plans = later & series.complete, np.empty((len(later), 2), dtype=np.int64)
    plans[:, 0] = 2 * later.view(np.int8) + ~series.empty
    plans[informed & series.declared.guided, 0] = GUIDED
    plans[:, 1] = informed & series.declared.auxiliary
    return plans


def jobs_of(series: Series, experiments: np.ndarray) -> np.ndarray:
    """``[experiments, 3]``: the first row of each, its number of rows, and its first row in the results."""
    lengths = np.diff(series.offsets)[experiments]
    columns = series.offsets[experiments], lengths, lengths.cumsum() - lengths
    return np.stack(columns, axis=1, dtype=np.int64)


def _drawing(piece: Piece) -> Callable[..., Sequence[Tensor]]:
    def function(**inputs: Tensor) -> Sequence[Tensor]:
        with Drawing(_scratch):
            return piece(**inputs)

    return function


@lru_cache(maxsize=32)
def _program(pieces: tuple[tuple[str, Path, int], ...], lengths: tuple[tuple[str, int], ...]) -> Program:
    graphs = {name: Trace(structure, [], []).lower(name) for name, structure, _ in pieces}
    starts = accumulate((count for _, _, count in pieces), initial=0)
    return Program(graphs, dict(zip(graphs, starts, strict=False)), dict(lengths))
