"""Trace a torch function along every branch, afresh at each call, so that nothing is ever stale."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from torchsysid.compiler.attributes import Attributes, Snapshot
from torchsysid.compiler.errors import KeptTensor, Unsupported
from torchsysid.compiler.recording import MAX_WORK
from torchsysid.compiler.replay import Changed, Log, Replay
from torchsysid.compiler.run import MAX_PATHS, Run, attempt
from torchsysid.compiler.trace import Path, Trace
from torchsysid.core.as_written import as_written
from torchsysid.core.calling import stack_nested

#: Held while recording, building graphs and compiling.
lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    _renew = lock._at_fork_reinit  # type: ignore[attr-defined]
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=_renew)


@dataclass(eq=False)
class Tracer:
    """Traces ``function(**inputs)``, which returns a sequence of tensors.

    Args:
        inputs: an example of each argument, on the CPU. Only shapes and dtypes matter.
        parameters: an example of the array ``"p"``.
        stand_ins: maps that array to the views of it that replace the model's parameters, by ``id``.
        model: whose attributes are put back after each branch that is only explored.
        random: allow random draws. The caller guards torch's generator.
        capture: trace outside tensors that need gradients as the array ``"g"``, one after the other. After
            each call they stand in ``captured``.
        budget: the most scalar operations in one run.
    """

    function: Callable[..., Sequence[Any]]
    inputs: Mapping[str, Tensor]
    parameters: Tensor | None = None
    stand_ins: Callable[[Tensor], Mapping[int, Tensor]] | None = None
    model: nn.Module | None = None
    random: bool = False
    capture: bool = False
    budget: int = MAX_WORK
    captured: list[Tensor] = field(default_factory=list)
    _trace: Trace | None = None
    _logs: list[tuple[Log, dict[str, Tensor]]] = field(default_factory=list)

    def __call__(self) -> Trace:
        """The function as it is now: the last call's own object if nothing changed. May raise ``Unsupported``."""
        with lock:
            if not self.is_current():
                self._trace = None
                with torch.inference_mode(False), torch.no_grad():
                    self._trace = self._record_without_memory()
            assert self._trace is not None
            return self._trace

    def is_current(self) -> bool:
        """Whether the last call's trace is known to hold still."""
        with lock:
            return self._trace is not None and self._unchanged()

    def outputs(self, inputs: Mapping[str, Tensor]) -> list[Tensor]:
        return [stack_nested(output) for output in self.function(**inputs)]

    def _unchanged(self) -> bool:
        self.captured = []
        try:
            with as_written, Attributes(self.model if len(self._logs) > 1 else None) as attributes:
                for log, inputs in self._logs:
                    attributes.rewind()
                    with Replay(log, self.captured) as replay:
                        ending = attempt(partial(self.outputs, inputs))
                    replay.finish(type(ending) if isinstance(ending, Exception) else ending)
        except Changed:
            return False
        return bool(self._logs)

    def _record_without_memory(self) -> Trace:
        """Record, and raise if what one branch leaves in the model's attributes changes a later call."""
        trace, endings = self._record()
        logs, captured = self._logs, self.captured
        for ending in endings[:8]:
            with Attributes(self.model, start=ending):
                later = self._record()[0]
            if later.structure != trace.structure or repr(later.constants) != repr(trace.constants):
                raise KeptTensor(
                    "the model has memory: one of its branches sets an attribute that a later call reads. "
                    "A solver calls it out of order and for many candidates, so keep that memory in the state"
                )
        self._logs, self.captured = logs, captured
        return trace

    def _record(self) -> tuple[Trace, list[Snapshot]]:
        """The trace, and where it has branches, the attributes after each run that changed a plain one."""
        self.captured, self._logs = [], []
        constants: list[float] = []
        runs: list[Run] = []
        endings: list[Snapshot] = []

        def explore(forced: list[bool], inherited: tuple[int, ...]) -> Path:
            attributes.rewind()
            run = Run(self, forced)
            runs.append(run)
            if run.guards and attributes.changed():
                endings.append(attributes.snapshot())
            if len(runs) + len(run.guards) - len(forced) > MAX_PATHS:
                raise run.too_many or Unsupported("so many Python branches")
            own = run.recording.constants
            # Up to its fork a run repeats its parent, and shares the parent's constants.
            shared = inherited if [constants[k] for k in inherited] == own[: len(inherited)] else ()
            places = (*shared, *range(len(constants), len(constants) + len(own) - len(shared)))
            constants.extend(own[len(shared) :])
            forks = tuple(
                explore([*forced, *[False] * (k - len(forced)), True], places[: run.guards[k]])
                for k in range(len(forced), len(run.guards))
            )
            return Path(tuple(run.recording.tape), places, run.error is not None, forks)

        with Attributes(self.model) as attributes:
            structure = explore([], ())
        shapes = [run.shapes for run in runs if run.error is None]
        if not shapes:
            raise runs[0].error  # type: ignore[misc]
        if any(
            list(map(torch.Size.numel, other)) != list(map(torch.Size.numel, shapes[0])) for other in shapes
        ):
            raise Unsupported("branches that return different shapes")
        if all([run.log.close() for run in runs]):
            self._logs = [(run.log, run.inputs) for run in runs]
        return Trace(
            structure, constants, shapes[0], next((run.cut for run in runs if run.cut), None)
        ), endings
