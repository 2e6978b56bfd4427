"""A parameter that knows its bounds and the scale on which it is searched."""

from __future__ import annotations

import copy
import math
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Distribution


class Parameter(nn.Parameter):
    """An ``nn.Parameter`` that holds a physical value, float64 by default.

    Args:
        value: a number or an array. By default the middle of the bounds on the search scale.
        bounds: ``(lower, upper)``, each a number or an array that broadcasts over the value.
            ``None`` or infinity leaves an end open.
        scale: ``"linear"`` or ``"log"``. By default an entry is searched on the log scale where its
            bounds are positive and span two decades or more.
        prior: a distribution in physical units, used by ``sample_posterior`` alone.
        per_experiment: experiment labels. The parameter gets a leading axis in their order, and the
            model's methods see one slice of it.
    """

    bounds: tuple[Tensor, Tensor]
    scale: str | None
    prior: Distribution | None
    per_experiment: list[Hashable] | None

    def __new__(
        cls,
        value: Any = None,
        *,
        bounds: tuple[Any, Any] | None = None,
        scale: str | None = None,
        prior: Distribution | None = None,
        per_experiment: Iterable[Hashable] | None = None,
    ) -> Parameter:
        if prior is not None and not isinstance(prior, Distribution):
            raise TypeError(f"prior must be a torch distribution, such as Normal(0, 1), not {prior!r}")
        lower, upper = parse_bounds(bounds)
        log = searched_in_log(lower, upper, scale)
        data = _middle(lower, upper, log) if value is None else _float64(value, "value")
        try:
            data, lower, upper = torch.broadcast_tensors(data, lower, upper)
        except RuntimeError:
            raise ValueError(
                f"bounds of shape {list(lower.shape)} do not broadcast over a value of shape "
                f"{list(data.shape)}. Give one number for each end, or one for each entry"
            ) from None
        check_inside(data, lower, upper, "the value")
        labels = None if per_experiment is None else _labels(per_experiment)
        if labels is not None:
            data, lower, upper = (part.expand(len(labels), *part.shape) for part in (data, lower, upper))
        device = value.device if isinstance(value, Tensor) else None
        state = {
            "bounds": (lower.contiguous(), upper.contiguous()),
            "scale": scale,
            "prior": prior,
            "per_experiment": labels,
        }
        return _rebuild(cls, data.contiguous().to(device, copy=True), True, state)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """Everything is set by ``__new__``, as for any tensor."""

    def __deepcopy__(self, memo: dict[int, Any]) -> Parameter:
        if id(self) not in memo:
            state = copy.deepcopy(self.__dict__, memo)
            memo[id(self)] = _rebuild(type(self), self.data.clone(), self.requires_grad, state)
        return memo[id(self)]

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _rebuild, (type(self), self.data, self.requires_grad, self.__dict__)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Parameter containing:\n{self.data!r}"


def parse_bounds(bounds: tuple[Any, Any] | None) -> tuple[Tensor, Tensor]:
    """Both ends as float64 tensors of one shape on the CPU, infinite where an end is open."""
    try:
        first, second = (None, None) if bounds is None else bounds
    except (TypeError, ValueError):
        raise ValueError(f"bounds must be a pair (lower, upper), not {bounds!r}") from None
    lower = _float64(-math.inf if first is None else first, "the lower bound")
    upper = _float64(math.inf if second is None else second, "the upper bound")
    try:
        lower, upper = torch.broadcast_tensors(lower, upper)
    except RuntimeError:
        raise ValueError(f"the two ends of the bounds {bounds!r} differ in length") from None
    if not (lower < upper).all():
        raise ValueError(
            f"bounds must be (lower, upper) with lower < upper, but {bounds!r} are reversed, equal or NaN. "
            "To fix a parameter, give it a value and call requires_grad_(False)"
        )
    return lower, upper


def searched_in_log(lower: Tensor, upper: Tensor, scale: str | None) -> Tensor:
    """Which entries are searched on the log scale."""
    if scale is None:
        # The slack keeps (0.07, 7) at two decades although 100 * 0.07 rounds above 7.
        return (lower > 0) & upper.isfinite() & (upper >= 100 * (1 - 1e-12) * lower)
    if scale not in ("linear", "log"):
        raise ValueError(f"scale must be 'linear' or 'log', not {scale!r}")
    if scale == "log" and not (lower > 0).all():
        raise ValueError("scale='log' needs a positive lower bound, as in bounds=(1e-6, 1)")
    return torch.full_like(lower, scale == "log", dtype=torch.bool)


def check_inside(value: Tensor, lower: Tensor, upper: Tensor, name: str) -> None:
    """Raise if an entry of ``value`` is not finite or lies outside its bounds, as its dtype rounds them."""
    lower, upper = lower.to(value.dtype), upper.to(value.dtype)
    outside = ~((value >= lower) & (value <= upper) & value.isfinite())
    if outside.any():
        v, low, high = (part[outside][0].item() for part in (value, lower, upper))
        raise ValueError(
            f"{name} is {v:g}, outside its bounds ({low:g}, {high:g}). Change the value or widen the bounds"
        )


def _float64(value: Any, name: str) -> Tensor:
    if isinstance(value, Tensor):
        return value.detach().to("cpu", torch.float64)
    try:
        return torch.from_numpy(np.array(value, dtype=np.float64))
    except (TypeError, ValueError):
        raise TypeError(f"{name} must be a number or an array of numbers, not {value!r}") from None


def _middle(lower: Tensor, upper: Tensor, log: Tensor) -> Tensor:
    middle = torch.where(log, lower.sqrt() * upper.sqrt(), lower / 2 + upper / 2)
    middle = torch.where(upper.isinf(), lower + lower.abs().clamp(min=1), middle)
    middle = torch.where(lower.isinf(), upper - upper.abs().clamp(min=1), middle)
    return torch.where(lower.isinf() & upper.isinf(), 0.0, middle)


def _labels(per_experiment: Iterable[Hashable]) -> list[Hashable]:
    if isinstance(per_experiment, str) or not isinstance(per_experiment, Iterable):
        raise TypeError(
            f"per_experiment must be a list of labels, such as data.experiments, not {per_experiment!r}"
        )
    labels = list(per_experiment.tolist() if hasattr(per_experiment, "tolist") else per_experiment)
    if not labels or len(set(labels)) < len(labels):
        raise ValueError(f"per_experiment must list each experiment once, but it is {labels!r}")
    return labels


def _rebuild(cls: type[Parameter], data: Tensor, requires_grad: bool, state: dict[str, Any]) -> Parameter:
    parameter = Tensor._make_subclass(cls, data, requires_grad)
    parameter.__dict__.update(state)
    return parameter
