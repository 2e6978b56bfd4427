"""Call a user's model with other parameter values, in float64, on one device.

Parameters are replaced by identity as operations meet them. The module itself is never touched, so
several threads may call it at once.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Container, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torchsysid.core.as_written import as_written

CPU = torch.device("cpu")
NARROW = (torch.float32, torch.float16, torch.bfloat16)

#: A model that raises one of these for some candidates rejects those candidates.
REJECTIONS = (ValueError, AssertionError, ArithmeticError)
#: Calls that turn a tensor into plain numbers, which neither a trace nor autograd can follow.
ESCAPES = frozenset(
    getattr(Tensor, name)
    for name in ("item", "tolist", "numpy", "__array__", "__float__", "__int__", "__index__", "__dlpack__")
)
_SEQUENCES = (tuple, list, deque, torch.nn.ParameterList)
_CASTS = frozenset((Tensor.float, Tensor.half, Tensor.bfloat16))
LITERALS = frozenset((torch.tensor, torch.as_tensor, torch.asarray))
_BUFFERS = frozenset((torch.zeros, torch.ones, torch.empty))
_FLOAT_FACTORIES = _BUFFERS | {torch.eye, torch.linspace, torch.logspace, torch.rand, torch.randn}
_FACTORIES = _FLOAT_FACTORIES | LITERALS | {torch.full, torch.arange, torch.scalar_tensor}


class Calling(TorchFunctionMode):
    """The context of one call of a model.

    Args:
        values: ``id`` of a parameter -> the tensor that takes its place.
        device: where every tensor of the call is put.
        batched: under ``vmap``, any batched tensor. New buffers become batched like it, so that the
            model can write into them.

    Attributes:
        checks: the outcomes of the checks inside ``torch.distributions``, which do not raise here.
        escaped: whether a value that needs a gradient left autograd's sight.
    """

    def __init__(
        self, values: Mapping[int, Tensor], device: torch.device = CPU, batched: Tensor | None = None
    ) -> None:
        super().__init__()
        self.values = dict(values)
        self.device = device
        self.batched = batched
        self.checks: list[Tensor] = []
        self.escaped = False
        self.converted: list[Tensor] = []  # kept alive, so that their ids stay theirs

    def __enter__(self) -> Calling:
        as_written.__enter__()
        super().__enter__()
        return self

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        as_written.__exit__()

    def resolve(self, value: Any) -> Any:
        """What stands for ``value`` in this call. Call it outside the context."""
        kind = type(value)
        if kind is float or kind is int:
            return value
        if kind is tuple or kind is list:
            return kind(map(self.resolve, value))
        if isinstance(value, Tensor):
            known = self.values.get(id(value))
            if known is not None:
                return known
            if (
                value.requires_grad
                and self.values
                and not torch.is_grad_enabled()
                and _stems_from(value, self.values)
            ):
                raise RuntimeError(
                    "the model reads a tensor that was computed from its parameters before the call, as in "
                    "__init__, and so would not follow them. Compute it in the method that uses it"
                )
            narrow = value.dtype in NARROW
            if narrow or value.device != self.device:
                self.converted.append(value)
                self.values[id(value)] = value.to(self.device, torch.float64 if narrow else value.dtype)
                return self.values[id(value)]
            return value
        if isinstance(value, _SEQUENCES) and holds_tensor(list(value)):
            return [self.resolve(item) for item in value]
        if kind is torch.dtype and value in NARROW:
            return torch.float64
        return self.device if kind is torch.device else value

    def valid(self) -> Tensor:
        """Whether every check of the call passed."""
        if not self.checks:
            return torch.ones((), dtype=torch.bool, device=self.device)
        return torch.stack(self.checks).all()

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = {key: self.resolve(value) for key, value in kwargs.items()} if kwargs else {}
        return self.apply(func, self.resolve(args), kwargs)

    def apply(self, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run one operation on resolved arguments. Subclasses watch the model here."""
        if func in _FACTORIES:
            return self._create(func, args, kwargs)
        if func is Tensor.new_tensor or (func is Tensor.new and isinstance(args[-1], list)):
            return self._create(torch.tensor, args[1:], {"dtype": args[0].dtype, **kwargs})
        if func is torch._is_all_true:
            self.checks.append(args[0].all())
            return True
        if func in _CASTS:
            return args[0].double()
        if func in ESCAPES or func is Tensor.detach:
            self.escaped |= args[0].requires_grad
            return func(args[0].detach(), *args[1:], **kwargs)
        result = func(*args, **kwargs)
        if type(result) is Tensor and result.dtype in NARROW:
            # Integers and Python floats met, as in (t > 1) * 0.1, and torch chose its default dtype.
            return func(*self._widened(args), **kwargs).double()
        return result

    def _create(self, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        args = (kwargs.pop("data"),) if "data" in kwargs else args
        if func in LITERALS and args and holds_tensor(args[0]):
            stacked = stack_nested(args[0], self.device).to(kwargs.get("dtype"))
            return stacked.clone() if func is torch.tensor else stacked
        kwargs["device"] = self.device
        if func in _FLOAT_FACTORIES and kwargs.get("dtype") is None:
            kwargs["dtype"] = torch.float64
        result = func(*args, **kwargs)
        if result.dtype in NARROW:
            result = func(*args, **{**kwargs, "dtype": torch.float64})
        if self.batched is not None and func in _BUFFERS:
            return result + torch.zeros_like(self.batched.sum(), dtype=result.dtype)
        return result

    def _widened(self, args: tuple[Any, ...]) -> list[Any]:
        if any(isinstance(arg, float) for arg in args):
            return [stack_nested(arg, self.device) if isinstance(arg, float) else arg for arg in args]
        return [arg.double() if isinstance(arg, Tensor) else arg for arg in args]


def stack_nested(value: Any, device: torch.device = CPU) -> Tensor:
    """A tensor from nested lists of tensors and numbers that, unlike ``torch.tensor``, keeps their graph."""
    if isinstance(value, Tensor):
        return value
    if isinstance(value, list | tuple) and holds_tensor(value):
        parts = [stack_nested(item, device) for item in value]
        return torch.stack(
            [part.reshape(()) if _is_single(item) else part for item, part in zip(value, parts, strict=True)]
        )
    return torch.as_tensor(value, dtype=torch.float64, device=device)


def _stems_from(tensor: Tensor, parameters: Container[int]) -> bool:
    """Whether autograd leads from the tensor to a parameter with one of these ids."""
    waiting, seen = [tensor.grad_fn], set()
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            if id(getattr(node, "variable", None)) in parameters:
                return True
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return False


def _is_single(value: Any) -> bool:
    return isinstance(value, Tensor) and value.numel() == 1


def holds_tensor(value: Any) -> bool:
    return isinstance(value, Tensor) or (isinstance(value, list | tuple) and any(map(holds_tensor, value)))
