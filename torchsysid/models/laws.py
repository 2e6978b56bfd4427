"""What ``observe`` may return, as one distribution that can be drawn from."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch import distributions as dist
from torch.distributions import Distribution


class SideBySide(Distribution):
    """Independent distributions for the outputs in turn. Each takes as many as it has entries."""

    def __init__(self, parts: Sequence[Distribution]) -> None:
        self.parts = list(parts)
        self.sizes = [(part.batch_shape + part.event_shape).numel() for part in parts]
        super().__init__(event_shape=torch.Size([sum(self.sizes)]), validate_args=False)

    def split(self, *rows: Tensor) -> list[tuple[Any, ...]]:
        """Each part, with its share of the last axis of each tensor."""
        return list(zip(self.parts, *(row.split(self.sizes, dim=-1) for row in rows), strict=True))

    def sample(self, sample_shape: Any = ()) -> Tensor:
        return torch.cat(
            [draw(part, sample_shape).double().reshape(*sample_shape, -1) for part in self.parts], dim=-1
        )


def entrywise(law: Distribution) -> Distribution:
    """The distribution without the wrappers that only declare its entries independent."""
    wraps = isinstance(law, dist.Independent) and type(law).log_prob is dist.Independent.log_prob
    return entrywise(law.base_dist) if wraps else law  # type: ignore[attr-defined]


def parts_of(law: Distribution) -> list[Distribution]:
    """The distributions that stand side by side in it, or itself alone, each ``entrywise``."""
    law = entrywise(law)
    return [inner for part in law.parts for inner in parts_of(part)] if isinstance(law, SideBySide) else [law]


def as_law(value: Any) -> Any:
    """One distribution for a distribution or a list of them. Anything else is returned as it is."""
    if isinstance(value, list | tuple) and any(isinstance(part, Distribution) for part in value):
        if not all(isinstance(part, Distribution) for part in value):
            raise TypeError(
                "observe returned distributions for some outputs and plain values for others. Give each "
                "output a distribution, such as Normal(value, sd)"
            )
        return SideBySide([as_law(part) for part in value])
    if not isinstance(value, Distribution):
        return value
    if not hasattr(value, "_batch_shape"):
        raise TypeError(
            f"{type(value).__name__} has no shape. End its __init__ with "
            "super().__init__(batch_shape, validate_args=False)"
        )
    return value


def draw(law: Distribution, shape: Sequence[int] = ()) -> Tensor:
    """``law.sample(shape)``, also for a mixture whose entries share their weights, where torch's fails."""
    law = entrywise(law)
    if isinstance(law, dist.MixtureSameFamily):
        law = copy.copy(law)
        law._mixture_distribution = law.mixture_distribution.expand(law.batch_shape)
    try:
        return law.sample(torch.Size(shape))
    except NotImplementedError:
        raise TypeError(
            f"{type(law).__name__} has no sample method, which prediction bands and the bootstrap need. "
            "Define sample(sample_shape), or leave the bands out with level=None"
        ) from None
