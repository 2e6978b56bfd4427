"""The ellipsoid around the best points, in which the Gaussian process works."""

from __future__ import annotations

import torch
from torch import Tensor

_MEMORY = 0.4  # the share of the last shape that is kept, so that no axis collapses in one round


class Region:
    """The points ``x`` with ``(x - centre) @ inverse(shape) @ (x - centre) <= 1``.

    Attributes:
        width: ``[n]``, its half-width along each axis.
        whiten: ``[n, n]``, maps ``scaled`` coordinates to those in which it is the unit ball.
        root: ``[n, n]``, maps a step in the unit ball to a step in ``x``.
    """

    def __init__(self, centre: Tensor, shape: Tensor) -> None:
        self.centre, self.shape = centre, shape
        self.width = shape.diagonal().sqrt()
        values, vectors = torch.linalg.eigh(shape / self.width / self.width[:, None])
        lengths = values.clamp(min=1e-12).sqrt()
        self.whiten = (vectors / lengths) @ vectors.T
        self.root = (vectors * lengths) @ vectors.T * self.width

    def scaled(self, points: Tensor) -> Tensor:
        """Offsets from the centre in half-widths."""
        return (points - self.centre) / self.width

    def rounded(self, points: Tensor) -> Tensor:
        """Coordinates in which the region is the unit ball."""
        return self.scaled(points) @ self.whiten

    def moved_to(self, points: Tensor) -> Region:
        """Most of the way from this region to the smallest ellipsoid that encloses ``[m, n]`` points.

        That ellipsoid comes from Titterington's multiplicative iteration. A covariance would not do:
        it shrinks as points pile up in the middle.
        """
        n = len(self.centre)
        weights = torch.full_like(points[:, 0], 1 / len(points))
        floor = 0.05 * self.shape + torch.diag(1e-10 * self.width.square() + 1e-26)
        for _ in range(8):
            centre = weights @ points
            offsets = points - centre
            shape = n * (offsets.T * weights) @ offsets + floor
            weights = weights * (1 + n * (torch.linalg.solve(shape, offsets.T).T * offsets).sum(1))
            weights = weights / weights.sum()
        return Region(centre, torch.lerp(shape, self.shape, _MEMORY))

    def steps(self, count: int, radius: float, generator: torch.Generator) -> Tensor:
        """Random steps in all directions, with lengths uniform up to ``radius`` times the region's own."""
        directions = self.centre.new_empty(count, len(self.centre)).normal_(generator=generator)
        lengths = self.centre.new_empty(count, 1).uniform_(0, radius, generator=generator)
        return (directions * lengths / directions.norm(dim=1, keepdim=True)) @ self.root
