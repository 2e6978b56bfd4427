"""Trace a torch function along every branch, afresh at each call, so that nothing is ever stale."""

from __future__ import annotations

import os
import threading
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchsysid.compiler.attributes import Attributes, Snapshot
from torchsysid.compiler.errors import KeptTensor, Unsupported
from torchsysid.compiler.graph import TRUE, Node, select, truth, var
from torchsysid.compiler.lowering import Lowering
from torchsysid.compiler.recording import MAX_WORK, Recording
from torchsysid.compiler.replay import Changed, Log, Replay, position_in
from torchsysid.compiler.tape import Entry
from torchsysid.compiler.tensorwise import Nodes, broadcast
from torchsysid.core.as_written import as_written
from torchsysid.core.calling import CPU, ESCAPES, REJECTIONS, Calling, stack_nested
from torchsysid.core.originals import RefuseOriginals

MAX_PATHS = 64

#: Held while recording, building graphs and compiling.
lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    _renew = lock._at_fork_reinit  # type: ignore[attr-defined]
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=_renew)


class Lowered(NamedTuple):
    """A function's outputs as arrays of nodes, whether they are valid, and how much noise they read."""

    outputs: list[Nodes]
    valid: Node
    draws: Counter[str]


class Path(NamedTuple):
    """A run that took the false side at each guard after its forced ones, and the runs that did not."""

    tape: tuple[Entry, ...]
    constants: tuple[int, ...]  # where its constants stand among those of the whole trace
    rejects: bool
    forks: tuple[Path, ...]  # one for each of its last guards


@dataclass(eq=False)
class Trace:
    """What a function does. Two traces with equal ``structure`` differ only in their ``constants``."""

    structure: Path
    constants: list[float]
    shapes: list[torch.Size]
    #: With ``capture``: the first step at which autograd would part from the graph's derivative.
    cut: Unsupported | None = None

    def lower(self, array: str) -> Lowered:
        """The graph. It reads the constants from ``array``, and each input from the array of its name."""
        return self.lower_with(lambda path: Lowering(path.tape, [var(array, k) for k in path.constants]))

    def lower_with(self, lowering: Callable[[Path], Lowering]) -> Lowered:
        """The graph, with each path lowered by the caller."""
        lowered = _lower(self.structure, lowering)
        assert lowered is not None
        return lowered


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

    def _outputs(self, inputs: Mapping[str, Tensor]) -> list[Tensor]:
        return [stack_nested(output) for output in self.function(**inputs)]

    def _unchanged(self) -> bool:
        self.captured = []
        try:
            with as_written, Attributes(self.model if len(self._logs) > 1 else None) as attributes:
                for log, inputs in self._logs:
                    attributes.rewind()
                    with Replay(log, self.captured) as replay:
                        ending = _attempt(partial(self._outputs, inputs))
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
        runs: list[_Run] = []
        endings: list[Snapshot] = []

        def explore(forced: list[bool], inherited: tuple[int, ...]) -> Path:
            attributes.rewind()
            run = _Run(self, forced)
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


class _Run(Calling):
    """One recorded run, which takes the ``forced`` sides at its first guards and the false side after them."""

    def __init__(self, tracer: Tracer, forced: list[bool]) -> None:
        super().__init__({})
        self.recording = Recording(tracer.random, tracer.budget)
        self.forced, self.captured, self.capture = forced, tracer.captured, tracer.capture
        self.guards: list[int] = []  # how many constants there were at each
        self.too_many: Unsupported | None = None
        self.cut: Unsupported | None = None
        self.inputs = {name: example.clone() for name, example in tracer.inputs.items()}
        for name, tensor in self.inputs.items():
            self.recording.add_input(tensor, name)
        if tracer.parameters is not None and tracer.stand_ins is not None:
            parameters = tracer.parameters.clone()
            self.recording.add_input(parameters, "p")
            self.values.update(tracer.stand_ins(parameters))
        self.log = Log(self.inputs.values(), tracer.capture)
        self.log.known.update(self.values)
        self.seen = len(self.recording.tape)  # how much of the tape came through torch functions
        originals = tracer.model.parameters() if self.values and tracer.model is not None else ()
        with RefuseOriginals(p for p in originals if id(p) in self.values), self.recording:
            with self:
                ending = _attempt(partial(tracer._outputs, self.inputs))
            if not isinstance(ending, Exception):
                self._refuse_unseen()
            self.error = ending if isinstance(ending, Exception) else None
            outputs = [] if isinstance(ending, Exception) else self.resolve(ending)
            valid = [self.valid()] if self.checks and not self.error else []
        if self.error and not isinstance(self.error, REJECTIONS):
            if not self.guards:
                raise self.error
            raise Unsupported(f"a branch that raises {self.error!r}")
        self.log.ending = self.log.describe(type(ending) if self.error else ending, self.captured)
        self.shapes = [output.shape for output in outputs]
        for output in outputs:
            self.recording.mark("output", output)
        for flag in valid:
            self.recording.mark("valid", flag)

    def resolve(self, value: Any) -> Any:
        wanted = self.capture and isinstance(value, Tensor) and value.requires_grad
        if wanted and id(value) not in self.values and id(value) not in self.log.known:
            if value.is_complex():
                raise Unsupported("complex numbers")
            start = sum(tensor.numel() for tensor in self.captured[: position_in(self.captured, value)])
            copy = value.detach().to(CPU, torch.float64).clone(memory_format=torch.contiguous_format)
            self.values[id(value)] = copy
            self.recording.add_input(copy, "g", start)
        return super().resolve(value)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        description = self.log.describe((args, kwargs) if kwargs else args, self.captured)
        self._refuse_unseen()
        try:
            result = super().__torch_function__(func, types, args, kwargs)
        finally:
            self.seen = len(self.recording.tape)
        self.log.append(func, description, args, result)
        return result

    def _refuse_unseen(self) -> None:
        # The parameters that such code reads would be taken for constants.
        if self.capture and self.seen != len(self.recording.tape):
            raise Unsupported("TorchScript or other code that runs outside Python")

    def _note_cut(self, func: Any, args: tuple[Any, ...]) -> None:
        if not torch._C._is_fwd_grad_enabled():  # torch turns it off inside Function.forward
            self.cut = Unsupported("the gradient of a custom autograd.Function")
        elif func is torch._C._set_grad_enabled:
            self.cut = Unsupported("the gradient through no_grad() or enable_grad()")
        elif (func in _CUTS and self.recording.is_traced(args[0])) or func is torch.autograd.grad:
            self.cut = Unsupported("the gradient through detach(), .data or a use of autograd")

    def apply(self, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.capture and self.cut is None:
            self._note_cut(func, args)
        if func in ESCAPES and self.recording.is_traced(args[0]):
            raise Unsupported(f"{_ESCAPE_NAMES.get(func.__name__, f'.{func.__name__}()')} on a tensor")
        if func is Tensor.__bool__ and self.recording.is_traced(args[0]) and args[0].numel() == 1:
            self.recording.mark("guard", args[0])
            self.guards.append(len(self.recording.constants))
            self.too_many = Unsupported(
                f"more than {MAX_PATHS} paths through Python branches (use torch.where)"
            )
            if len(self.guards) > MAX_PATHS:
                raise self.too_many
            return len(self.guards) <= len(self.forced) and self.forced[len(self.guards) - 1]
        return super().apply(func, args, kwargs)


_CUTS = frozenset((Tensor.detach, Tensor.detach_, torch.detach, Tensor.data.__get__, Tensor.register_hook))  # type: ignore[attr-defined]
_ESCAPE_NAMES = {
    "__float__": "float() or a function of math",
    "__array__": "a NumPy function",
    "__int__": "int()",
}


def _attempt(run: Callable[[], list[Tensor]]) -> list[Tensor] | Exception:
    try:
        return run()
    except Exception as error:
        return error


def _lower(path: Path, lowering: Callable[[Path], Lowering]) -> Lowered | None:
    """The graph of a path and its forks, or None if all of them reject."""
    run = lowering(path)
    valid = truth(run.marks["valid"][0].item()) if run.marks["valid"] else TRUE
    result = None if path.rejects else Lowered(run.marks["output"], valid, run.draws)
    for guard, fork in zip(reversed(run.marks["guard"]), reversed(path.forks), strict=False):
        result = _merge(truth(guard.item()), _lower(fork, lowering), result)
    return result


def _merge(condition: Node, yes: Lowered | None, no: Lowered | None) -> Lowered | None:
    if no is None:
        return None if yes is None else yes._replace(valid=yes.valid & condition)
    if yes is None:
        return no._replace(valid=no.valid & ~condition)
    pairs = zip(yes.outputs, no.outputs, strict=True)
    outputs = [broadcast(partial(select, condition), a.reshape(b.shape), b) for a, b in pairs]
    valid = yes.valid if yes.valid is no.valid else (condition & yes.valid) | (~condition & no.valid)
    return Lowered(outputs, valid, yes.draws | no.draws)
