"""A model of the loss near its minimum, made from all the evaluations so far."""

from __future__ import annotations

import math

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor

from torchsysid.optim.gaussian_process.region import Region
from torchsysid.optim.gaussian_process.surrogate import FIT_ERRORS, Surrogate, prior

_KNEE = 3.0  # heights above this are compressed
_REACH = 3.0  # points further out than this many radii of the region are left out
_MOST_POINTS = 200

__all__ = ["FIT_ERRORS", "Landscape"]


class Landscape:
    """A Gaussian process of the *height* ``(loss - best) / level`` in and around a region.

    A log-likelihood spans thousands across a box and only its top few units matter. So large heights
    are compressed and count for less, and far points are left out.

    Args:
        points, losses: ``[m, n]`` and ``[m]``, all finite.
        level: the rise of the loss from its lowest value to the region's edge.
        hyper, noise: the last fit's hyperparameters, and its noise in units of the loss.
        refit: whether to improve on them. If that fails they are used as they are.
    """

    def __init__(
        self,
        points: Tensor,
        losses: Tensor,
        region: Region,
        level: float,
        hyper: Tensor | None,
        noise: float,
        refit: bool = True,
    ) -> None:
        self.region, self.level, self.best = region, level, losses.min().item()
        heights = ((losses - self.best) / level).clamp(max=1e300)
        distances = region.rounded(points).norm(dim=1).masked_fill(heights == 0, 0)
        count = max(int((distances < _REACH).sum()), 6 * points.shape[1])
        near = distances.argsort(stable=True)[: min(count, _MOST_POINTS)]
        self.points, heights = points[near], heights[near]
        self.heights = torch.where(heights > _KNEE, _KNEE * (1 + (heights / _KNEE).log()), heights)
        slack = 0.1 * (self.heights - 1).clamp(min=0) ** 1.5

        if hyper is None:
            hyper = prior(points.shape[1])[0]
        else:
            hyper = torch.cat([hyper.new_tensor([min(noise / level, 0.1)]).log(), hyper[1:]])
        data = region.scaled(self.points), self.heights - 1, slack, region.whiten, hyper
        try:
            self.process = Surrogate(*data, refit=refit)
        except FIT_ERRORS:
            self.process = Surrogate(*data, refit=False)
        self._bias, self._bias_slope = 0.0, torch.zeros_like(region.centre)

    def debias(self, noise: float) -> None:
        """Take half the noise's variance off the loss from now on. ``noise`` is its standard deviation.

        That is the bias of minus the log of an unbiased likelihood estimate. How the variance changes
        across the region comes from a ridge regression of the squared residuals.
        """
        means = self.mean(self.points)
        inside = means <= max(1.0, means.min().item())
        squares = (self.heights - means)[inside].square()
        z = self.region.rounded(self.points[inside])
        centred = z - z.mean(0)
        excess = squares / squares.mean().clamp(min=1e-300) - 1
        ridge = torch.diag(torch.full_like(self._bias_slope, 4.0))
        slope = torch.linalg.solve(centred.T @ centred + ridge, centred.T @ excess)
        bias = noise * (noise / self.level) / 2
        self._bias, self._bias_slope = bias * (1 - (z.mean(0) @ slope).item()), bias * slope

    def mean(self, points: Tensor) -> Tensor:
        """The expected height at ``[P, n]`` points."""
        return self.process.mean(self.region.scaled(points)) + self._offset(points)

    def posterior(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and covariance of the heights."""
        mean, covariance = self.process.posterior(self.region.scaled(points))
        return mean + self._offset(points), covariance

    def to_loss(self, heights: Tensor) -> Tensor:
        """Losses for the heights that the other methods return."""
        expanded = torch.where(heights > _KNEE, _KNEE * (heights / _KNEE - 1).exp(), heights)
        return self.best + self.level * expanded

    def incumbent(self) -> Tensor:
        """The evaluated point with the lowest expected loss."""
        return self.points[self.mean(self.points).masked_fill(self.heights > 1, math.inf).argmin()]

    def minimum(self, start: Tensor, radius: float, lower: Tensor, upper: Tensor) -> Tensor:
        """The minimiser of the mean inside the limits, at most ``radius`` of the region from ``start``."""
        n, root = len(start), self.region.root
        stencil = torch.cat([torch.zeros_like(root[:1]), 1e-4 * root, -1e-4 * root])

        def value_and_slope(step: np.ndarray) -> tuple[float, np.ndarray]:
            values = self.mean(start + torch.from_numpy(step) @ root + stencil).numpy()
            return values[0], (values[1 : n + 1] - values[n + 1 :]) / 2e-4

        room = torch.cat([start - lower, upper - start]) / self.region.width.repeat(2)
        normals = (root / self.region.width).T
        walls, gaps = torch.cat([normals, -normals])[room < radius].numpy(), room[room < radius].numpy()
        inside = {
            "type": "ineq",
            "fun": lambda step: np.append(walls @ step + gaps, radius**2 - step @ step),
            "jac": lambda step: np.vstack([walls, -2 * step]),
        }
        options = {"maxiter": 30, "ftol": 1e-6}
        step = minimize(
            value_and_slope, np.zeros(n), jac=True, method="SLSQP", constraints=inside, options=options
        ).x
        return (start + torch.from_numpy(step).nan_to_num(0, 0, 0) @ root).clamp(lower, upper)

    def _offset(self, points: Tensor) -> Tensor:
        return 1 - (self._bias + self.region.rounded(points) @ self._bias_slope).clamp(min=0)
