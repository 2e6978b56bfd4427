"""Find the field of a function as it is now. Traces and code are kept, but never the function itself."""

from __future__ import annotations

import contextlib
import weakref
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from torchsysid.compiler.errors import TooLarge, Unsupported
from torchsysid.compiler.recording import MAX_WORK
from torchsysid.compiler.trace import Form, Trace
from torchsysid.compiler.tracing import Tracer, lock
from torchsysid.ode.dropin.field import Field, field_of
from torchsysid.ode.dropin.members import divisions
from torchsysid.ode.dropin.request import Request

#: How many functions keep their trace, and how many graphs keep their code.
KEPT = 64
#: Scalar operations of a whole batch beyond which its call is not even recorded.
MAX_RECORDED = 50_000_000

Shapes = tuple[tuple[int, ...], ...]


class Traced(NamedTuple):
    """A function at one call: its field, the trace's constants, and the tensors that need gradients."""

    field: Field
    constants: np.ndarray
    captured: list[Tensor]
    cut: Unsupported | None


def traced(func: Any, request: Request, is_tuple: bool) -> Traced:
    """May raise ``Unsupported``, or whatever the function raises."""
    shapes = tuple([tuple(part.shape) for part in request.parts])
    with lock, torch.no_grad():
        site = _site(source_of(func), shapes, is_tuple)
        if site.too_large.get(id(func)) is func:
            raise TooLarge("what was too large before")
        try:
            return site.trace(func, request.grid.backwards)
        except TooLarge:
            with contextlib.suppress(TypeError):  # not every object can be referred to weakly
                site.too_large[id(func)] = func
            raise


def source_of(func: Any) -> Any:
    """What stays the same when a function is made afresh: its code, or its class."""
    while isinstance(func, partial):
        func = func.func
    return getattr(func, "__code__", None) or type(func)


class _Site:
    """Functions with one source, on states of the same shapes. The tracer notices all other changes."""

    def __init__(self, source: Any, shapes: Shapes, is_tuple: bool) -> None:
        self.shapes, self.is_tuple = shapes, is_tuple
        self.func: Any = None
        self.too_large: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        with torch.inference_mode(False):
            examples = {
                str(k): torch.ones(shape, dtype=torch.float64, device="cpu") for k, shape in enumerate(shapes)
            }
            examples["t"] = torch.ones((), dtype=torch.float64, device="cpu")
        budget = min(MAX_WORK * next(divisions(shapes)).count, MAX_RECORDED)
        self._tracer = Tracer(self._rates, examples, capture=True, budget=budget)
        self._last: tuple[Trace, bool, Field | None, np.ndarray] | None = None

    def _rates(self, t: Tensor, **parts: Tensor) -> list[Any]:
        model = self._tracer.model
        modules = () if model is None else model.modules()
        saved = [(vars(module), dict(vars(module))) for module in modules]
        try:
            return list(self.func(t, tuple(parts.values()))) if self.is_tuple else [self.func(t, parts["0"])]
        finally:
            for attributes, before in saved:
                _drop_examples(attributes, before)

    def trace(self, func: Any, backwards: bool) -> Traced:
        tracer, owner = self._tracer, getattr(func, "__self__", func)
        self.func, tracer.model = func, owner if isinstance(owner, nn.Module) else None
        try:
            trace = tracer()
            if self._last is None or self._last[:2] != (trace, backwards):
                field = _field(Form.of(trace), self.shapes, backwards)
                self._last = trace, backwards, field, self._constants(trace)
            _, _, field, constants = self._last
            if field is None:
                raise TooLarge("so large a model")
            field.require_gain()
            return Traced(field, constants, tracer.captured, trace.cut)
        except Unsupported as reason:
            if sum(tensor.numel() for tensor in tracer.captured) > MAX_WORK:
                raise TooLarge("a large network") from reason
            raise
        finally:
            self.func, tracer.model, tracer.captured = None, None, []

    def _constants(self, trace: Trace) -> np.ndarray:
        """Those of a new trace, once a second run has shown that they are not drawn or counted in Python."""
        if not self._tracer().same_as(trace):
            raise Unsupported("a function that changes from one call to the next")
        return np.array(trace.constants, dtype=np.float64)


def _drop_examples(attributes: dict[str, Any], before: dict[str, Any]) -> None:
    """Take back the tensors that a module stored while it was traced. They hold example values."""
    for name in [name for name, value in attributes.items() if type(value) is Tensor]:
        if name in before:
            attributes[name] = before[name]
        else:
            del attributes[name]


_site = lru_cache(KEPT)(_Site)


@lru_cache(KEPT)
def _field(form: Form, shapes: Shapes, backwards: bool) -> Field | None:
    """None if the graph is too large to build."""
    try:
        return field_of(form.trace, shapes, backwards)
    except TooLarge:
        return None
