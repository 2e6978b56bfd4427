"""Run a function once along one path through its Python branches, recording it."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from torchsysid.compiler.errors import Unsupported
from torchsysid.compiler.recording import Recording
from torchsysid.compiler.replay import Log, position_in
from torchsysid.core.calling import CPU, ESCAPES, REJECTIONS, Calling
from torchsysid.core.originals import RefuseOriginals

if TYPE_CHECKING:
    from torchsysid.compiler.tracing import Tracer

MAX_PATHS = 64


class Run(Calling):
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
                ending = attempt(partial(tracer.outputs, self.inputs))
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


def attempt(run: Callable[[], list[Tensor]]) -> list[Tensor] | Exception:
    try:
        return run()
    except Exception as error:
        return error
