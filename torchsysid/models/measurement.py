"""The likelihood of one row with missing entries, and its curvature.

These run inside a model's call (see ``core.calling``), so that both engines take them from here.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch import distributions as dist
from torch.distributions import Distribution

from torchsysid.models.laws import SideBySide, entrywise

#: The information on the location and on the scale, where the scale is 1.
_LOCATION_AND_SCALE: dict[Any, tuple[float, float]] = {
    dist.Normal: (1, 2),
    dist.Laplace: (1, 1),
    dist.Cauchy: (0.5, 0.5),
}


class NoCentre(TypeError):
    """A distribution can be fitted, but has no mean or median to predict."""


def has_marginals(law: Distribution) -> bool:
    """Whether it is a multivariate normal, and no subclass has given it another density."""
    return type(law).log_prob in (dist.MultivariateNormal.log_prob, dist.LowRankMultivariateNormal.log_prob)


def check_entries(law: Distribution, outputs: int) -> torch.Size:
    """Its shape, which must have an entry for each output."""
    shape = law.batch_shape + law.event_shape
    if shape.numel() != outputs:
        raise ValueError(
            f"observe returned a distribution of shape {list(shape)}, but the model has {outputs} output(s). "
            "Give it one entry for each name in outputs"
        )
    return shape


def log_density(law: Distribution, y: Tensor, present: Tensor) -> Tensor:
    """The log density of the entries of ``y``, shape ``[m]``, that are ``present``. The others may be NaN.

    A law with one entry for each output gives their sum, and a multivariate normal its marginal. For any
    other joint law a row that is partly missing has no density, and gives NaN.
    """
    law = entrywise(law)
    shape = check_entries(law, len(y))
    y, present = y.reshape(shape), present.reshape(shape)
    if isinstance(law, SideBySide):
        return torch.stack([log_density(*part) for part in law.split(y, present)]).sum()
    if not law.event_shape:
        return torch.where(present, law.log_prob(torch.where(present, y, _inside(law))), 0.0).sum()
    if isinstance(law, dist.MultivariateNormal | dist.LowRankMultivariateNormal) and has_marginals(law):
        return _marginal_normal(
            law.mean.reshape(-1), law.covariance_matrix, y.reshape(-1), present.reshape(-1)
        )
    stand_in = law.mean if type(law).mean is not Distribution.mean else torch.ones_like(y)
    joint = law.log_prob(torch.where(present.all(), y, stand_in)).sum()
    return torch.where(present.all(), joint, torch.where(present.any(), math.nan, 0.0))


def centre(law: Distribution) -> Tensor:
    """What a distribution predicts: its mean, or where it has none its location or its median."""
    law = entrywise(law)
    if isinstance(law, SideBySide):
        return torch.cat([centre(part).reshape(-1) for part in law.parts])
    if isinstance(law, dist.StudentT | dist.Cauchy):
        return law.loc
    try:
        return law.mean
    except NotImplementedError:
        if not isinstance(law, dist.TransformedDistribution):
            if type(law).icdf is Distribution.icdf:
                raise NoCentre(
                    f"{type(law).__name__} does not say what it predicts. Give it a property mean"
                ) from None
            return law.icdf(torch.tensor(0.5))
        value = centre(law.base_dist)
        for transform in law.transforms:
            value = transform(value)
        return value


def information(law: Distribution, present: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Pairs of a quantity and a weight, both flat, that give the Fisher information of a row.

    It is the sum of ``weight * outer(gradient, gradient)`` over all entries: exactly for the normal,
    log-normal, Laplace, Cauchy, Poisson and binomial laws, and closely for the others. The list is empty
    for a law that has no moments.
    """
    law = entrywise(law)
    shape = law.batch_shape + law.event_shape
    present = present.reshape(shape)
    if isinstance(law, SideBySide):
        each = [information(*part) for part in law.split(present)]
        return [pair for pairs in each for pair in pairs] if all(each) else []
    pairs = [(value, weight, present) for value, weight in _pairs(law)]
    if isinstance(law, dist.MultivariateNormal):
        spread = law.variance[..., None] * law.variance[..., None, :]
        pairs.append((law.covariance_matrix.tril(-1), 1 / spread, present[..., None] & present[..., None, :]))
    return [
        (
            torch.where(seen, value, 0.0).reshape(-1),
            torch.where(seen & (weight < math.inf), weight, 0.0).reshape(-1),
        )
        for value, weight, seen in pairs
    ]


def _pairs(law: Any) -> list[tuple[Tensor, Tensor]]:
    for kind, (location, spread) in _LOCATION_AND_SCALE.items():
        if isinstance(law, kind):
            return [(law.loc, location / law.scale**2), (law.scale, spread / law.scale**2)]
    if isinstance(law, dist.StudentT):
        df, shared = law.df, 1 / ((law.df + 3) * law.scale**2)
        return [
            (law.loc, (df + 1) * shared),
            (law.scale, 2 * df * shared),
            (df, 3.5 / (df**2 * (df + 1) * (df + 3))),
        ]
    if isinstance(law, dist.Poisson | dist.Binomial | dist.Bernoulli | dist.Exponential | dist.Geometric):
        return [(law.mean, 1 / law.variance)]
    if isinstance(law, dist.NegativeBinomial):
        excess = law.mean**2 / (law.total_count**2 * law.variance)
        return [(law.mean, 1 / law.variance), (law.total_count, 0.5 * excess**2)]
    if isinstance(law, dist.Gamma):
        shape = law.concentration
        return [(law.mean, 1 / law.variance), (shape, (0.5 + 1 / (6 * shape + 2)) / shape**2)]
    if isinstance(law, dist.LogNormal):
        return _pairs(law.base_dist)
    try:
        return [(law.mean, 1 / law.variance), (law.variance, 0.5 / law.variance**2)]
    except NotImplementedError:
        return []


def _inside(law: Distribution) -> Tensor | float:
    """Some point of the support, to stand where a measurement is missing."""
    try:
        support: Any = law.support
    except NotImplementedError:
        return 1.0
    while hasattr(support, "base_constraint"):  # as of a mixture
        support = support.base_constraint
    lower, upper = getattr(support, "lower_bound", None), getattr(support, "upper_bound", None)
    if lower is None:
        return 0.0 if upper is None else upper - 1.0
    if support.is_discrete:
        return lower + 0.0
    return lower + 1.0 if upper is None else (lower + upper) / 2


def _marginal_normal(mean: Tensor, covariance: Tensor, y: Tensor, present: Tensor) -> Tensor:
    # A missing entry becomes an independent standard normal, measured at its mean.
    both = present[:, None] & present[None, :]
    factor, failed = torch.linalg.cholesky_ex(
        torch.where(both, covariance.reshape(both.shape), torch.eye(len(y)))
    )
    error = torch.where(present, torch.where(present, y, 0.0) - mean, 0.0)
    white = torch.linalg.solve_triangular(factor, error[:, None], upper=False)
    value = (
        -0.5 * (white.square().sum() + present.sum() * math.log(2 * math.pi)) - factor.diagonal().log().sum()
    )
    return torch.where(failed == 0, value, math.nan)
