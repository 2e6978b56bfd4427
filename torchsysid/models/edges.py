"""Likelihoods whose support moves with the parameters, such as ``Uniform(x - w, x + w)``.

Their loss is infinite nearly everywhere, and lowest where some measurements lie on an edge of the support. So a
search takes the edge as a quadratic penalty, of a *hardness* that it raises by stages. The penalty begins just
inside the edge, which makes the last stage's optimum possible (Nocedal and Wright 2006, chapter 17).
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch import distributions as dist
from torch.distributions import Distribution

from torchsysid.models.laws import SideBySide, entrywise
from torchsysid.models.measurement import check_entries, information, log_density

#: The hardness that means no penalty, but the likelihood itself.
EXACT = 1.0
_OWN_EDGES = (dist.Uniform, dist.Pareto, dist.GeneralizedPareto)
_SHIFTABLE = (
    dist.Exponential,
    dist.Gamma,
    dist.Weibull,
    dist.LogNormal,
    dist.HalfNormal,
    dist.Beta,
    dist.Uniform,
)


def has_edges(law: Distribution) -> bool:
    """Whether it, or one of its parts, is a law of torch's with an edge that a parameter can move."""
    law = entrywise(law)
    if isinstance(law, SideBySide):
        return any(map(has_edges, law.parts))
    if _is_one_of(law, _OWN_EDGES):
        return True
    transforms: Any = law.transforms if type(law) is dist.TransformedDistribution else []
    if not transforms or any(type(step) is not dist.AffineTransform or step.event_dim for step in transforms):
        return False
    base = law.base_dist  # type: ignore[attr-defined]
    shifts = any(isinstance(step.loc, Tensor) for step in transforms)
    stretches = isinstance(base, dist.Beta) and any(isinstance(step.scale, Tensor) for step in transforms)
    return _is_one_of(base, _SHIFTABLE) and (shifts or stretches or isinstance(base, dist.Uniform))


def margin(hardness: Any) -> Any:
    """How far inside the edge the penalty begins, in widths of the law. It shrinks slower than the overshoot."""
    return 5 * (hardness + 1000) ** (-2 / 3)


def penalised(law: Distribution, y: Tensor, hardness: Tensor) -> tuple[Tensor, list[tuple[Tensor, Tensor]]]:
    """A row's loss, and pairs as those of ``information``. An entry of ``y`` is missing where ``hardness`` is 0."""
    law, present = entrywise(law), hardness > 0
    if not has_edges(law):
        loss = -log_density(law, y, present)
        return loss, information(law, present) or [(loss.reshape(1), torch.ones(1))]
    shape = check_entries(law, len(y))
    if isinstance(law, SideBySide):
        losses, pairs = zip(*(penalised(*part) for part in law.split(y, hardness)), strict=True)
        return torch.stack(losses).sum(), [pair for part in pairs for pair in part]
    y, hardness, present = (part.reshape(shape) for part in (y, hardness, present))
    base, z, stretch = _unshifted(law, y)
    lower, upper, width = _extent(base)
    gap = torch.where(hardness == EXACT, 0.0, margin(hardness)) * width
    inside = torch.maximum(z, lower + gap)
    inside = inside if upper is None else torch.minimum(inside, upper - gap)
    own, beyond = stretch - base.log_prob(inside), (z - inside) / width
    penalty = torch.where((hardness == EXACT) & (beyond != 0), math.inf, hardness * beyond**2 / 2)
    weights: list[tuple[Tensor, Any]] = [(beyond, hardness), (own, 1.0), ((z - lower) / width, 1.0)]
    return torch.where(present, own + penalty, 0.0).sum(), [
        (torch.where(present, value, 0.0).reshape(-1), (present * weight).reshape(-1))
        for value, weight in weights
    ]


def _is_one_of(law: Distribution, kinds: tuple[type[Distribution], ...]) -> bool:
    return any(isinstance(law, kind) and type(law).log_prob is kind.log_prob for kind in kinds)


def _unshifted(law: Any, y: Tensor) -> tuple[Any, Tensor, Any]:
    """The law before its shifts and scalings, ``y`` for that law, and the logarithm of the scaling."""
    if type(law) is not dist.TransformedDistribution:
        return law, y, 0.0
    stretch: Any = 0.0
    step: Any
    for step in reversed(law.transforms):
        y, stretch = (y - step.loc) / step.scale, stretch + torch.as_tensor(step.scale).abs().log()
    return law.base_dist, y, stretch


def _extent(law: Any) -> tuple[Any, Any, Tensor]:
    """The edges of its support, and a width of the law."""
    lower, upper = law.support.lower_bound, getattr(law.support, "upper_bound", None)
    if isinstance(law, dist.Pareto):  # these two may have no variance
        return lower, upper, law.scale / law.alpha
    return lower, upper, law.scale if isinstance(law, dist.GeneralizedPareto) else law.stddev
