"""Measurements that have no density whatever the parameters are."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch import distributions as dist
from torch.distributions import Distribution, constraints

from torchsysid.core.calling import REJECTIONS
from torchsysid.models.laws import SideBySide, parts_of
from torchsysid.models.measurement import has_marginals


def first_impossible(law_at: Callable[[int], Any], y: Tensor) -> tuple[int, int, str] | None:
    """The row and column of the first such cell of ``y``, and what is wrong with it.

    The law may differ between rows, so a suspect is judged by the law of its own row.
    """
    suspects, row = torch.ones_like(y, dtype=torch.bool), 0
    while suspects.any():
        law = None
        with torch.no_grad(), contextlib.suppress(*REJECTIONS):
            law = law_at(row)
        if not isinstance(law, Distribution) or (law.batch_shape + law.event_shape).numel() != y.shape[1]:
            return None
        whole = SideBySide(parts_of(law))
        suspects &= torch.cat([_impossible(*pair) for pair in whole.split(y)], dim=1)
        if suspects[row].any():
            k = int(suspects[row].int().argmax())
            part = whole.parts[np.searchsorted(np.cumsum(whole.sizes), k, side="right")]
            return row, k, _complaint(part, y[row, k])
        row = int(suspects.any(dim=1).int().argmax())
    return None


def _complaint(law: Distribution, value: Tensor) -> str:
    name = type(law).__name__
    if value.isnan():
        return (
            f"the cell is empty, but the joint distribution {name} needs whole rows. Fill it in, empty the "
            "rest of the row, or return one distribution for each output"
        )
    return (
        f"{value:g} is impossible under {name}, whose support is {_support(law)}. Correct the cell, leave it "
        "empty, or let observe return a distribution that allows it"
    )


def _impossible(law: Distribution, y: Tensor) -> Tensor:
    """Which of the ``[rows, entries]`` cells rule out every distribution of this kind."""
    present = ~y.isnan()
    if law.event_shape:
        return ~present & present.any(dim=1, keepdim=True) & (not has_marginals(law))
    support = _support(law)
    return torch.zeros_like(present) if support is None else present & ~support.check(y)


def _support(law: Distribution) -> Any:
    """As much of the support as no parameter can move, or None."""
    owner = next(kind for kind in type(law).__mro__ if {"support", "log_prob"} & vars(kind).keys())
    if not law._validate_args or "support" not in vars(owner) or owner is Distribution:
        return None  # a log_prob of the user's may well take what its parent's refuses
    if isinstance(law, dist.MixtureSameFamily):
        return _support(law.component_distribution)
    support: Any = law.support
    if constraints.is_dependent(support) or hasattr(support, "base_constraint"):
        return None
    if any(isinstance(end, Tensor) for end in vars(support).values()):
        return constraints.nonnegative_integer if isinstance(law, dist.Binomial) else None
    return support
