"""The minimum of a noisy loss and the curvature there, where a quadratic is too symmetric to give them.

A likelihood is lopsided in a persistence near 1 or a variance near 0. Its curvature then changes by tens of
percent within the Monte Carlo error of an estimate, and a quadratic's slope is biased.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchsysid.core.importing import library
from torchsysid.optim.quadratic import coefficients

MOST_ENTRIES = 10  # a cubic in ten entries has 286 terms
_REACH = 1.5  # how far the minimum is sought, in standard errors of each entry
_ROUNDS = 3
#: In its own standard errors: a curvature that needs no more runs, and one that is not mistaken for none.
_CLEAR, _VISIBLE = 5.0, 3.0
#: The prior standard deviations of a coefficient of each degree, and of a bend, in standard errors.
_TERMS, _BEND = np.array([1e6, 1e6, 1e6, 0.1]), 2.0
#: The terms that are left out are taken to be this times the square of the loss above its lowest.
_MISFIT = 0.1


@dataclass(frozen=True)
class Minimum:
    """Where the loss is lowest.

    Attributes:
        point, covariance: ``[n]``, and the inverse Hessian there.
        gain: how much higher the loss is at the estimate.
        doubt: how much higher the loss is expected to be at ``point`` than at the true minimum, by noise.
    """

    point: Tensor
    covariance: Tensor
    gain: float
    doubt: float


def measure_minimum(
    loss: Callable[[Tensor], Tensor],
    estimate: Tensor,
    covariance: Tensor,
    runs: tuple[Tensor, Tensor],
    noise: float,
    limits: tuple[Tensor, Tensor],
    generator: torch.Generator,
) -> Minimum | None:
    """Fit a cubic to ``runs``, add runs on two shells that follow its shape, and fit it again, until it is clear.

    Args:
        covariance: a first measurement around ``estimate``.
        runs: points and their losses, from that measurement.
        noise: the standard deviation of a loss.

    Returns:
        ``None`` unless there is a minimum nearby, inside the limits, with a positive curvature.
    """
    n, ends = len(estimate), np.stack([end.numpy() for end in limits])
    radius = math.sqrt(2 * max(0.3, min(8 * noise, 2.0), 3 * noise))
    frame = _Frame(estimate.numpy(), covariance.numpy(), np.zeros(n))
    points, losses = (part.numpy() for part in runs)
    near = np.linalg.norm(frame.inward(points), axis=1) < 2 * radius
    points, losses = points[near], losses[near]
    if np.isfinite(losses).sum() < 2 * coefficients(n):
        return None
    cubic = _Cubic.through(points, losses, noise, frame, ends)
    bottom = cubic.bottom(ends)
    for _ in range(_ROUNDS):
        frame = cubic.frame if bottom is None else bottom.frame
        steps = estimate.new_empty(5 * coefficients(n), n).normal_(generator=generator).numpy()
        steps *= radius / np.linalg.norm(steps, axis=1, keepdims=True)
        steps[::2] /= 2  # on one shell, a cubic term could not be told from the slope
        added = frame.outward(np.concatenate([steps, -steps])).clip(*ends)
        points = np.concatenate([points, added])
        losses = np.append(losses, loss(torch.from_numpy(added)).numpy())
        cubic = _Cubic.through(points, losses, noise, frame, ends)
        bottom = cubic.bottom(ends)
        if bottom is None or bottom.clarity > _CLEAR:
            break
    if bottom is None or bottom.clarity < _VISIBLE:
        return None
    if (abs(ends - bottom.frame.centre) < 0.5 * bottom.frame.errors).any():
        return None  # with runs on one side alone, a bend cannot be told from the curvature
    at_estimate, lowest = cubic(np.stack([estimate.numpy(), bottom.frame.centre]))
    point, covariance = torch.from_numpy(bottom.frame.centre), torch.from_numpy(bottom.frame.covariance)
    return Minimum(point, covariance, max(float(at_estimate - lowest), 0.0), cubic.doubt)


class _Frame:
    """Coordinates ``z`` that make ``covariance`` round, after each entry has been bent like a logarithm.

    An entry ``d`` standard errors from the centre becomes ``log(1 + bend * d) / bend``.
    """

    def __init__(self, centre: np.ndarray, covariance: np.ndarray, bends: np.ndarray) -> None:
        self.centre, self.covariance = centre, covariance
        self.bends = np.where(abs(bends) < 1e-9, 1e-9, bends)
        self.errors = np.sqrt(covariance.diagonal())
        self.root = np.linalg.cholesky(covariance / self.errors / self.errors[:, None]).T

    def inward(self, points: np.ndarray) -> np.ndarray:
        bent = np.log1p(np.maximum(self.bends * (points - self.centre) / self.errors, 1e-9 - 1)) / self.bends
        return bent @ np.linalg.inv(self.root)

    def outward(self, z: np.ndarray) -> np.ndarray:
        return self.centre + self.errors * np.expm1(self.bends * (z @ self.root)) / self.bends


class _Bottom(NamedTuple):
    frame: _Frame  # of a minimum and the inverse Hessian there
    clarity: float  # the least ratio of a principal curvature to its standard error


@dataclass(frozen=True)
class _Cubic:
    """A cubic in a frame's ``z``: ``weights`` times the products of three entries of ``(1, z)``."""

    frame: _Frame
    weights: np.ndarray
    precision: np.ndarray  # of the weights
    residuals: np.ndarray  # in standard deviations, with those of the priors

    @classmethod
    def through(
        cls, points: np.ndarray, losses: np.ndarray, noise: float, frame: _Frame, ends: np.ndarray
    ) -> _Cubic:
        """The most probable one. The frame's bends are fitted too, with their poles outside the limits."""
        points, losses = points[np.isfinite(losses)], losses[np.isfinite(losses)]
        rises = (losses - np.quantile(losses, 0.15)).clip(max=1e6)
        trust = 1 / np.hypot(max(noise, 1e-3), _MISFIT * rises.clip(0) ** 2)
        priors = 1 / _TERMS[(_factors(points.shape[1]) > 0).sum(axis=1)]

        def with_bends(bends: np.ndarray) -> _Cubic:
            bent = _Frame(frame.centre, frame.covariance, bends)
            design = _products(bent.inward(points)) * trust[:, None]
            precision = design.T @ design + np.diag(priors**2)
            weights = np.linalg.solve(precision, design.T @ (rises * trust))
            residuals = [design @ weights - rises * trust, priors * weights, bends / _BEND]
            return cls(bent, weights, precision, np.concatenate(residuals))

        below, above = abs(ends - frame.centre) / frame.errors + 1e-3
        bounds = -1 / above - 1e-6, 1 / below + 1e-6
        start = np.clip(frame.bends + 0.01, 0.99 * bounds[0], 0.99 * bounds[1])
        solution = library("scipy.optimize").least_squares(
            lambda bends: with_bends(bends).residuals, start, bounds=bounds, max_nfev=12, xtol=1e-3, ftol=1e-4
        )
        return with_bends(solution.x)

    def __call__(self, points: np.ndarray) -> np.ndarray:
        return _products(self.frame.inward(points)) @ self.weights

    @property
    def doubt(self) -> float:
        """Half the variance of the slope, which is the loss that it costs where the curvature is 1."""
        linear = slice(1, 1 + len(self.frame.centre))
        return float(np.linalg.inv(self.precision).diagonal()[linear].sum() / 2)

    def bottom(self, ends: np.ndarray) -> _Bottom | None:
        """Its minimum, if it has one that is near and inside ``ends``."""
        frame, n = self.frame, len(self.frame.centre)
        third = np.zeros((n + 1,) * 3)  # the third derivatives, if the 1 in (1, z) were a variable
        for order in itertools.permutations(_factors(n).T):
            third[order] += self.weights
        z = np.zeros(n)
        for _ in range(20):  # Newton's method, in steps of at most half a standard error
            second = third @ np.append(1, z)
            hessian, slope = second[1:, 1:], second[1:] @ np.append(1, z) / 2
            curvatures, axes = np.linalg.eigh(hessian)
            step = axes @ (slope @ axes / curvatures.clip(0.1))
            z -= step / max(1.0, 2 * float(np.linalg.norm(step)))
        point = frame.outward(z)
        settled = abs(step).max() < 1e-3 and curvatures.min() > 0.1 and abs(z @ frame.root).max() < _REACH
        if not (settled and (ends[0] < point).all() and (point < ends[1]).all()):
            return None
        stretch = np.exp(frame.bends * (z @ frame.root))
        jacobian = frame.root * frame.errors * stretch
        covariance = jacobian.T @ np.linalg.solve(hessian, jacobian)
        bends = frame.bends * np.sqrt(covariance.diagonal()) / frame.errors / stretch  # the same poles
        # Second differences are exact for a cubic, and linear in the weights.
        differences = _products(z + axes.T) + _products(z - axes.T) - 2 * _products(z[None])
        variances = (differences * np.linalg.solve(self.precision, differences.T).T).sum(axis=1)
        return _Bottom(_Frame(point, covariance, bends), float((curvatures / np.sqrt(variances)).min()))


def _factors(n: int) -> np.ndarray:
    """``[terms, 3]``: the constant, then the linear terms, then the others."""
    return np.array(list(itertools.combinations_with_replacement(range(n + 1), 3)))


def _products(z: np.ndarray) -> np.ndarray:
    padded = np.column_stack([np.ones(len(z)), z])
    first, second, third = _factors(z.shape[1]).T
    return padded[:, first] * padded[:, second] * padded[:, third]
