"""Standard errors from the curvature of the loss at the estimate."""

from __future__ import annotations

import math
import numbers
from dataclasses import dataclass
from typing import Any

import numpy as np

from torchsysid.core.importing import library
from torchsysid.data.cells import matches
from torchsysid.estimation.surface import Surface
from torchsysid.estimation.uncertainty.covariance import Covariance, count_columns, roots, squares
from torchsysid.estimation.uncertainty.curvature import observed, precisely
from torchsysid.estimation.uncertainty.fitted import Fitted

#: An entry is on its bound within this share of its range and of its standard error.
NEAR = 1e-3


@dataclass(frozen=True)
class Information:
    """What the data say about the parameters.

    Attributes:
        count: the number of measurements.
        dof: the degrees of freedom of an estimated variance. Infinite where none is estimated.
        unit: the rise in the loss that is one unit of chi-squared: the variance, or a half for a likelihood.
        constant: what is added to the negative log-likelihood by known standard deviations.
        remarks: on how the standard errors were found, where that was not the usual way.
        on_edge: whether measurements lie on an edge of their distribution that the parameters move.
    """

    covariance: Covariance
    count: int
    dof: float
    unit: float
    likelihood: bool
    constant: float = 0.0
    remarks: tuple[str, ...] = ()
    on_edge: bool = False

    def known_unit(self) -> float:
        """``unit``, for work that cannot be done without it."""
        if not self.unit > 0:
            raise ValueError("the fit leaves no residual from which to judge the noise. Give the data an sd")
        return self.unit

    def quantile(self, level: float) -> float:
        """How many standard errors reach to each side. Its square is the F or chi-squared quantile."""
        if not (isinstance(level, numbers.Real) and 0 < level < 1):
            raise ValueError(f"level must lie between 0 and 1, such as 0.95, not {level!r}")
        special, share = library("scipy.special"), 0.5 + level / 2
        return float(special.ndtri(share) if math.isinf(self.dof) else special.stdtrit(self.dof, share))

    def profile_quantile(self, level: float) -> float:
        """On an edge each entry can add two degrees of freedom to the likelihood ratio, as w of Uniform(0, w) does."""
        usual, entries = self.quantile(level), len(self.covariance.root)
        return math.sqrt(library("scipy.special").chdtri(2 * entries, 1 - level)) if self.on_edge else usual

    def log_likelihood(self, loss: float) -> float:
        """For least squares that of normal errors, at the likeliest variance unless it is known."""
        if self.likelihood:
            return -loss
        if math.isinf(self.dof):
            return -loss / 2 - self.constant
        return -self.count / 2 * (math.log(2 * math.pi * loss / self.count) + 1) if loss else math.inf


@np.errstate(all="ignore")
def of_ode(fitted: Fitted, loss: float) -> Information:
    """Gauss-Newton's curvature for least squares, and the observed information for a likelihood."""
    surface, point = fitted.surface()
    free, remarks, on_edge = surface.objective.free, [], False
    surface, gradient, curvature = precisely(surface, point)
    count, weights = int(surface.sizes[0].sum()), surface.objective.schedule.measurements()[1]
    # Flat directions are sought with all entries free, or a ridge that ends on a bound would be missed.
    root, flat = roots(curvature, free.own, np.zeros(gradient.shape, dtype=bool))
    undetermined = squares(flat) > squares(root)
    estimated = not (surface.likelihood or fitted.data.sd)
    unit = 0.5 if surface.likelihood else loss / count if estimated else 1.0
    on_bound = _on_bound(surface, point, gradient, curvature, unit)
    if on_bound.any():
        root = roots(curvature, free.own, on_bound)[0]
    dof = count - count_columns(root, free.own) if estimated else math.inf
    if estimated:
        unit = loss / dof if dof > 0 else math.nan
        if dof <= 0:
            remarks.append("No measurement is left over to estimate the noise. Give sd, or more data.")
    if not curvature.any():
        remarks.append("The loss has no usable derivatives at the estimate.")
    elif surface.likelihood:
        correction = observed(surface, point, curvature, root)
        if on_edge := correction is None and surface.edged:
            remarks.append(
                "Measurements lie on the edge of the distribution, where standard errors are only a rough guide. "
                "Take intervals from profile() or bootstrap()."
            )
        elif correction is None:
            remarks.append("The loss is not a smooth bowl here, so the expected information was used.")
        else:
            root = root @ correction
    remarks += _on_missing_sd(fitted)

    index = free.index[:, : free.directions].cpu().numpy()
    whole = _gathered(index, free.own, free.size, root * np.sqrt(2 * unit), flat, on_bound, undetermined)
    constant = count / 2 * math.log(2 * math.pi) - weights[weights > 0].log().sum().item()
    return Information(whole, count, dof, unit, surface.likelihood, constant, tuple(remarks), on_edge)


def _on_missing_sd(fitted: Fitted) -> list[str]:
    given = {k for key in fitted.data.sd for k in matches(key, fitted.outputs)}
    without = [name for k, name in enumerate(fitted.outputs) if k not in given]
    return [f"The sd of {', '.join(without)} is taken as 1."] if given and without else []


def of_state_space(fitted: Fitted, details: dict[str, Any]) -> Information:
    """From the covariance that the fit measured through the filter's noise."""
    size, count = len(fitted.theta), int(np.isfinite(fitted.measurements(fitted.data)).sum())
    own, shared = np.zeros(size, dtype=bool), np.full(size, -1)
    if "covariance" not in details:
        unknown = Covariance(np.full((size, size), np.nan), np.zeros((size, size)), own, shared, own, own)
        remark = "There are no standard errors, because the fit did not end at a maximum."
        return Information(unknown, count, math.inf, 0.5, True, remarks=(remark,))
    matrix, on_bound, undetermined = (
        details[key].numpy() for key in ("covariance", "on_bound", "undetermined")
    )
    stderr = np.sqrt(matrix.diagonal())
    scale = np.where(stderr > 0, stderr, 1.0)
    values, vectors = np.linalg.eigh(matrix / scale / scale[:, None])
    root, flat = stderr[:, None] * vectors * np.sqrt(values.clip(0)), np.outer(undetermined, np.ones(size))
    return Information(
        Covariance(root, flat, own, shared, on_bound, undetermined), count, math.inf, 0.5, True
    )


def _on_bound(
    surface: Surface, point: np.ndarray, gradient: np.ndarray, curvature: np.ndarray, unit: float
) -> np.ndarray:
    (lower, upper, log, width), own = surface.limits, surface.objective.free.own
    values = point[:, : len(own)]
    pull, stiffness = surface.summed(gradient), surface.summed(curvature.diagonal(axis1=1, axis2=2))
    on_bound = np.zeros(values.shape, dtype=bool)
    for gap, outward in ((values - lower, pull), (upper - values, -pull)):
        close = gap <= NEAR * width * np.where(log, values, 1.0)
        on_bound |= close & ((gap**2 * stiffness <= 2 * unit * NEAR**2) | (outward > gap * stiffness))
    return on_bound


def _gathered(index: np.ndarray, own: np.ndarray, size: int, *local: np.ndarray) -> Covariance:
    """The rows of ``[J, D, ...]`` arrays by whole entry. An entry that no job sees is undetermined."""
    flat = np.zeros((size, len(own)))
    flat[:, own.argmax()] = 1.0
    apart, nowhere = len(index) + np.arange(size), np.zeros(size, dtype=bool)
    blank = Covariance(np.zeros_like(flat), flat, own, apart, on_bound=nowhere, undetermined=~nowhere)
    for whole, part in zip((blank.root, blank.flat, blank.on_bound, blank.undetermined), local, strict=True):
        whole[index] = part
    blank.group[index] = np.where(own, np.arange(len(index))[:, None], -1)
    return blank
