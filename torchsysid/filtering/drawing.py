"""A model's random draws, taken from a generator of ours and reduced to five kinds.

They are ``randn``, ``rand``, ``poisson``, ``binomial`` and ``_standard_gamma``, which ``vmap`` batches and
the compiler lowers. An argument out of its range fails a check (see ``core.calling``) instead of raising.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from torchsysid.core.calling import stack_nested
from torchsysid.filtering.rewrites import REWRITES

#: The largest mean or number of trials of a count. Beyond it, floats no longer hold every integer.
LARGEST_COUNT = 2.0**52


class Drawing(TorchFunctionMode):
    """The context of a stochastic model's call, to be entered inside a ``Calling``."""

    def __init__(self, generator: torch.Generator) -> None:
        super().__init__()
        self.generator = generator
        self.operations = 0

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        self.operations += 1
        rule = _RULES.get(func)
        if rule is None:
            return REWRITES.get(func, func)(*args, **(kwargs or {}))
        kwargs = {key: value for key, value in (kwargs or {}).items() if key != "generator"}
        out = kwargs.pop("out", None)
        result = rule(self.generator, *args, **kwargs)
        return result if out is None else out.copy_(result)


def _guarded(value: Tensor, condition: Tensor, stand_in: float) -> Tensor:
    torch._is_all_true(condition)
    return torch.where(condition, value, stand_in)


def _gaussian(source: torch.Generator, shape: Sequence[int]) -> Tensor:
    return torch.randn(shape, generator=source)


def _uniform(source: torch.Generator, shape: Sequence[int]) -> Tensor:
    return torch.rand(shape, generator=source)


def _exponential(source: torch.Generator, shape: Sequence[int]) -> Tensor:
    return -torch.log(1 - _uniform(source, shape))


def _normal(source: torch.Generator, mean: Any = 0.0, std: Any = 1.0, size: Any = None, **_: Any) -> Tensor:
    mean, std = torch.broadcast_tensors(stack_nested(mean), stack_nested(std))
    torch._is_all_true(std >= 0)
    return mean + std * _gaussian(source, mean.shape if size is None else size)


def _between(source: torch.Generator, x: Tensor, *ends: float, **named: float) -> Tensor:
    given = {"from": 0.0, "to": 1.0, **dict(zip(("from", "to"), ends, strict=False)), **named}
    return x.copy_(given["from"] + (given["to"] - given["from"]) * _uniform(source, x.shape))


def _bernoulli(source: torch.Generator, input: Tensor, p: Any = None) -> Tensor:
    p = input if p is None else stack_nested(p)
    torch._is_all_true((p >= 0) & (p <= 1))
    return (_uniform(source, input.shape) < p).to(input.dtype)


def _poisson(source: torch.Generator, input: Tensor) -> Tensor:
    return torch.poisson(_guarded(input, (input >= 0) & (input <= LARGEST_COUNT), 0.0), generator=source)


def _binomial(source: torch.Generator, count: Tensor, prob: Tensor) -> Tensor:
    count = _guarded(count, (count >= 0) & (count <= LARGEST_COUNT) & (count == count.floor()), 0.0)
    prob = _guarded(prob, (prob >= 0) & (prob <= 1), 0.0)
    both = 0 * (count + prob)  # vmap's rule needs the two batched alike
    return torch.binomial(count + both, prob + both, generator=source)


def _gamma(source: torch.Generator, input: Tensor) -> Tensor:
    return torch._standard_gamma(_guarded(input, (input > 0) & (input < math.inf), 1.0), generator=source)


def _dirichlet(source: torch.Generator, input: Tensor) -> Tensor:
    # In logarithms, because the gamma draws of small concentrations underflow.
    torch._is_all_true(input > 0)
    logs = _gamma(source, input + 1).log() - _exponential(source, input.shape) / input
    return logs.softmax(-1).clamp(torch.finfo(torch.float64).tiny, 1 - 2.0**-53)


def _multinomial(
    source: torch.Generator, input: Tensor, num_samples: int, replacement: bool = False
) -> Tensor:
    sums = input.cumsum(-1)
    torch._is_all_true((input >= 0) & (sums[..., -1:] > 0))
    if num_samples > 1 and not replacement:
        return (input / _exponential(source, input.shape)).topk(num_samples).indices
    levels = _uniform(source, (*input.shape[:-1], num_samples)) * sums[..., -1:]
    return (sums[..., None, :-1] <= levels[..., None]).sum(-1)


def _integers(source: torch.Generator, *args: Any, dtype: Any = None, **named: Any) -> Tensor:
    names = [name for name in ("low", "high", "size") if name not in named]
    given = {"low": 0, **dict(zip(names[len(names) - len(args) :], args, strict=True)), **named}
    spread = (given["high"] - given["low"]) * _uniform(source, given["size"])
    return (given["low"] + spread.floor()).to(dtype or torch.int64)


def _dropout(
    source: torch.Generator, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    if not training:
        return input
    result = torch.where(_uniform(source, input.shape) < p, 0.0, input / (1 - p))
    return input.copy_(result) if inplace else result


def _seeded(func: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda source, *args, **kwargs: func(*args, generator=source, **kwargs)


_RULES: dict[Any, Callable[..., Tensor]] = {
    **{func: _seeded(func) for func in (torch.randn, torch.rand, torch.randperm, Tensor.random_)},
    torch.randn_like: lambda source, input, **_: _gaussian(source, input.shape),
    torch.rand_like: lambda source, input, **_: _uniform(source, input.shape),
    torch.randint_like: _seeded(torch.randint_like),
    torch.randint: _integers,
    torch.normal: _normal,
    torch.poisson: _poisson,
    torch.binomial: _binomial,
    torch._standard_gamma: _gamma,
    torch._sample_dirichlet: _dirichlet,
    **dict.fromkeys((torch.bernoulli, Tensor.bernoulli), _bernoulli),
    **dict.fromkeys((torch.multinomial, Tensor.multinomial), _multinomial),
    functional.dropout: _dropout,
    Tensor.uniform_: _between,
    Tensor.normal_: lambda source, x, mean=0.0, std=1.0: x.copy_(_normal(source, mean, std, x.shape)),
    Tensor.log_normal_: lambda source, x, mean=1.0, std=2.0: x.copy_(
        _normal(source, mean, std, x.shape).exp()
    ),
    Tensor.bernoulli_: lambda source, x, p=0.5: x.copy_(_bernoulli(source, x, p)),
    Tensor.exponential_: lambda source, x, lambd=1.0: x.copy_(_exponential(source, x.shape) / lambd),
    Tensor.geometric_: lambda source, x, p: x.copy_((_exponential(source, x.shape) / -math.log1p(-p)).ceil()),
    Tensor.cauchy_: lambda source, x, median=0.0, sigma=1.0: x.copy_(
        median + sigma * torch.tan(math.pi * (_uniform(source, x.shape) - 0.5))
    ),
}
