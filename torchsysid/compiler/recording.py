"""Record one run of a torch function as a tape of ATen operators.

A tensor is *traced* when its storage holds something computed from the inputs, so views and in-place
writes need no rules of their own. Every other number that meets a traced one is lifted into a list of
constants: two runs that differ only in such numbers give equal tapes.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchsysid.compiler import lowering
from torchsysid.compiler.errors import KeptTensor, TooLarge, Unsupported
from torchsysid.compiler.tape import Entry, Indices, Lifted, Literal, View
from torchsysid.core.importing import DispatchMode

#: Scalar operations in one tape. Beyond this, torch's own kernels do as well, and compiling takes long.
MAX_WORK = 20_000

_IGNORED = frozenset(("_unsafe_view", "_linalg_check_errors", "_assert_async", "_assert_tensor_metadata"))
_INDEX_ARGUMENTS = frozenset(("index", "indices"))
_NUMBER_TYPES = frozenset(
    ("Tensor", "number", "float", "Optional[Tensor]", "Optional[number]", "Optional[float]")
)
_computed: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()  # by any recording so far


class _Operator(NamedTuple):
    name: str
    ignored: bool
    random: bool
    in_place: bool
    arguments: tuple[tuple[str, bool, Any], ...]  # name, whether a Python number in it is data, default


@cache
def _describe(func: Any) -> _Operator:
    name, schema = func.overloadpacket.__name__, func._schema
    random = torch.Tag.nondeterministic_seeded in func.tags
    ignores_values = (name.endswith("_like") or name.startswith("new_")) and not random
    ignored = func.is_view or torch.Tag.inplace_view in func.tags or name in _IGNORED or ignores_values
    arguments = tuple((a.name, str(a.type) in _NUMBER_TYPES, a.default_value) for a in schema.arguments)
    return _Operator(name, ignored, random, schema.is_mutable, arguments)


class Recording(DispatchMode):
    """Appends to ``tape`` and ``constants`` while it is active. ``random`` allows random draws."""

    def __init__(self, random: bool, budget: int = MAX_WORK) -> None:
        super().__init__()
        self.random, self.budget = random, budget
        self.tape: list[Entry] = []
        self.constants: list[float] = []
        self.work = 0
        self._numbers: dict[torch.UntypedStorage, int] = {}
        self._lifted: dict[tuple[Any, ...], tuple[Lifted, list[float]]] = {}

    def is_traced(self, value: Any) -> bool:
        if isinstance(value, Tensor):
            return value.untyped_storage() in self._numbers
        return isinstance(value, list | tuple) and any(map(self.is_traced, value))

    def add_input(self, tensor: Tensor, array: str, start: int = 0) -> None:
        """Trace a tensor that owns its storage as consecutive entries of ``array``."""
        self.tape.append(Entry("input", (array, start), (self._new_view(tensor),)))

    def mark(self, kind: str, tensor: Tensor) -> None:
        """Note the present value of a tensor as a ``"guard"``, an ``"output"`` or the flag ``"valid"``."""
        self.tape.append(Entry(kind, (self._operand(tensor),), ()))

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        operator = _describe(func)
        if operator.name == "_linalg_check_errors":
            return None  # a singular matrix makes its lane NaN instead
        if operator.ignored:
            return func(*args, **kwargs)
        if not (operator.random or self.is_traced(args) or self.is_traced(tuple(kwargs.values()))):
            self._refuse_kept(args)
            return func(*args, **kwargs)
        if operator.random and not self.random:
            raise Unsupported(f"the random draw {operator.name}")
        values = [*args, *(kwargs.get(name, default) for name, _, default in operator.arguments[len(args) :])]
        lowering.require(func, values, self.is_traced)
        if operator.in_place and not self.is_traced(args[0]):
            self._adopt(args[0])
        operands = tuple(
            self._argument(operator, name, is_data, value, default)
            for (name, is_data, default), value in zip(operator.arguments, values, strict=True)
        )
        result = func(*args, **kwargs)
        results = result if isinstance(result, tuple | list) else (result,)
        self._spend(operator.name, args, results)
        self.tape.append(Entry(func, operands, tuple(map(self._new_view, results))))
        return result

    def _spend(self, name: str, args: Sequence[Any], results: Sequence[Tensor]) -> None:
        inner = (
            args[-1].shape[-2] if name.endswith("mm") else args[-1].shape[-1] if name.endswith("mv") else 1
        )
        self.work += inner * results[0].numel()
        if self.work > self.budget:
            raise TooLarge(f"a model of more than {self.budget:,} scalar operations (reached at {name})")

    def _argument(self, operator: _Operator, name: str, is_data: bool, value: Any, default: Any) -> Any:
        if isinstance(value, list | tuple):
            return tuple(self._argument(operator, name, False, item, None) for item in value)
        if isinstance(value, Tensor):
            if name in _INDEX_ARGUMENTS and not self.is_traced(value):
                return Indices(tuple(value.reshape(-1).tolist()), tuple(value.shape), value.dtype)
            return self._operand(value)
        if not is_data or not isinstance(value, int | float):
            return value
        small_exponent = name == "exponent" and abs(value) <= 8 and (2 * value) % 1 == 0
        if small_exponent or name == "ord" or (name in ("alpha", "beta") and value == default):
            return Literal(float(value))
        return self._lift([float(value)], ())

    def _operand(self, tensor: Tensor) -> View | Lifted:
        if self.is_traced(tensor):
            return self._new_view(tensor)
        self._refuse_kept(tensor)
        if tensor.numel() > self.budget or tensor.is_complex():
            refusal = Unsupported if tensor.is_complex() else TooLarge
            raise refusal(f"a constant tensor of dtype {tensor.dtype} and shape {list(tensor.shape)}")
        # The same memory read twice is one constant, so that expressions on it can be shared.
        values = tensor.detach().reshape(-1).tolist()
        key = (tensor.untyped_storage(), tensor.shape, tensor.stride(), tensor.storage_offset())
        if key not in self._lifted or self._lifted[key][1] != values:
            self._lifted[key] = self._lift(values, tuple(tensor.shape)), values
        return self._lifted[key][0]

    def _lift(self, values: list[float], shape: tuple[int, ...]) -> Lifted:
        self.constants += values
        return Lifted(len(self.constants) - len(values), shape)

    def _adopt(self, tensor: Tensor) -> None:
        """Trace a constant buffer from here on, because a traced value is about to be written into it."""
        if tensor.untyped_storage() in _computed:
            raise Unsupported("a write into a buffer that is kept between calls")
        whole = tensor.as_strided((_length(tensor),), (1,), 0)
        before = self._operand(whole)
        self._numbers[tensor.untyped_storage()] = len(self._numbers)
        self.tape.append(Entry(torch.ops.aten.clone.default, (before, None), (self._new_view(whole),)))

    def _new_view(self, tensor: Tensor) -> View:
        storage = tensor.untyped_storage()
        number = self._numbers.get(storage)
        if number is None:
            if tensor.is_complex():
                raise Unsupported("complex numbers")
            number = self._numbers[storage] = len(self._numbers)
            _computed.add(storage)
        shape = tuple(tensor.shape)
        return View(
            number, _length(tensor), shape, tensor.stride(), int(tensor.storage_offset()), tensor.dtype
        )

    def _refuse_kept(self, value: Any) -> None:
        if isinstance(value, list | tuple):
            for item in value:
                self._refuse_kept(item)
        elif isinstance(value, Tensor) and value.untyped_storage() in _computed:
            raise KeptTensor(
                "the model reads a tensor that it computed from its parameters, state or inputs in an earlier "
                "call and kept. Calls for many candidates run side by side, so compute it where it is used"
            )


def _length(tensor: Tensor) -> int:
    return tensor.untyped_storage().nbytes() // tensor.element_size()
