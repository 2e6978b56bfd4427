"""The slope and curvature of a negative log-likelihood that can be evaluated only with noise."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from torchsysid.optim.quadratic import coefficients

MOST_ENTRIES = 50  # the regression's memory grows with the fourth power of their number
#: A curvature under this many of its standard errors gets up to this many times the runs.
DOUBTFUL, PATIENCE = 3.5, 5
_ROUNDS = 15


@dataclass(frozen=True)
class Bowl:
    """A quadratic in ``z``, for the loss at ``centre + z @ axes``. It was measured where ``|z| = 1``.

    Attributes:
        axes: ``[n, n]``, in rows. They are the principal axes, so the quadratic has no cross terms.
        slope, curvature: ``[n]``, the first and second derivatives along them.
        error: the standard error of a curvature, from the scatter around the quadratic.
    """

    axes: Tensor
    slope: Tensor
    curvature: Tensor
    error: float

    @property
    def flat(self) -> Tensor:
        """``[n]``: the axes along which the curvature is lost in the noise."""
        return self.curvature <= self._visible

    @property
    def clarity(self) -> float:
        """The least curvature, in its standard errors."""
        return self.curvature.min().item() / max(self.error, 1e-300)

    @property
    def covariance(self) -> Tensor:
        """The inverse Hessian in the coordinates of ``centre``, with the flat axes left out."""
        deviations = self.axes[~self.flat] / self.curvature[~self.flat, None].sqrt()
        return deviations.T @ deviations

    @property
    def least_covariance(self) -> Tensor:
        """The same with the flat axes left in, at the most curvature that the noise could hide."""
        deviations = self.axes / self.curvature.clamp(min=self._visible)[:, None].sqrt()
        return deviations.T @ deviations

    @property
    def _visible(self) -> float:
        return max(2.5 * self.error, 1e-3)

    @property
    def undetermined(self) -> Tensor:
        """``[n]``: the coordinates that the flat axes move by more than their standard error."""
        return self.axes[self.flat].square().sum(0) > self.covariance.diagonal()

    @property
    def gain(self) -> float:
        """How far the loss would fall towards the quadratic's minimum, as far out as it was measured."""
        slope, curvature = self.slope.abs(), self.curvature.clamp(min=1e-300)
        step = (slope / curvature).clamp(max=1)
        return (slope * step - curvature * step.square() / 2).sum().item()

    def seen_from(self, offset: Tensor) -> Bowl:
        """The same quadratic around a centre moved by ``offset``."""
        z = torch.linalg.solve(self.axes.T, offset)
        return replace(self, slope=self.slope + self.curvature * z)


def measure_bowl(
    loss: Callable[[Tensor], Tensor],
    centre: Tensor,
    at_centre: Tensor,
    axes: Tensor,
    room: Tensor,
    rise: float,
    least: int,
    generator: torch.Generator,
    patience: int = PATIENCE,
) -> Bowl | None:
    """Regress the loss on points of an ellipsoid, reshaped until the loss rises by ``rise`` all round.

    Points come in opposite pairs, so that the loss's lopsidedness does not reach the curvature.

    Args:
        loss: ``[P, n]`` -> ``[P]``, infinite where it fails.
        at_centre: one or more losses at the centre.
        axes: ``[n, n]``, a first guess at the ellipsoid's half-axes.
        room: ``[n]``, how far from the centre each coordinate may go.
        least: how many points the final regression should have. Up to ``patience`` times as many are taken
            while a curvature is not clearly above zero.

    Returns:
        ``None`` if the loss failed at too many points.
    """
    n, bowl = len(centre), None
    offsets, losses = centre.new_zeros(len(at_centre), n), at_centre
    _, axes = _within(axes, room, torch.ones_like(room))
    count = 2 * coefficients(n)
    for _ in range(_ROUNDS):
        frames = centre.new_empty(math.ceil(count / (2 * n)), n, n).normal_(generator=generator)
        steps = torch.linalg.qr(frames).Q.flatten(0, 1) @ axes
        steps = torch.cat([steps, -steps])
        new = loss(centre + steps)
        offsets, losses = torch.cat([offsets, steps]), torch.cat([losses, new])
        z = torch.linalg.solve(axes, offsets, left=False)
        usable = losses.isfinite() & (z.norm(dim=1) < 1.4)
        found = int(usable[len(at_centre) :].sum())
        if found < 1.5 * coefficients(n):
            axes = axes / 3 if new.isinf().sum() > 0.75 * len(new) else axes
            continue
        bowl = _regress(z[usable], losses[usable], axes)
        stiffness = (bowl.curvature / (2 * rise)).clamp(0.1, 100)
        change, axes = _within(bowl.axes, room, stiffness)
        if ((change > 0.4) & (change < 2.5)).all():
            doubtful = bowl.clarity < DOUBTFUL
            if found >= least * (patience if doubtful else 1):
                break
            count = least - found if found < least else least
    return bowl


def _within(axes: Tensor, room: Tensor, stiffness: Tensor) -> tuple[Tensor, Tensor]:
    """Divide the squared lengths of ``axes`` by ``stiffness``, and by more to keep within ``room``.

    Returns the divisors as they came out, and the new axes.
    """
    change, directions = torch.linalg.eigh(torch.diag(stiffness) + (axes / room) @ (axes / room).T)
    return change, (directions / change.sqrt()).T @ axes


def _regress(z: Tensor, losses: Tensor, axes: Tensor) -> Bowl:
    n = z.shape[1]
    first, second = torch.triu_indices(n + 1, n + 1, device=z.device)
    padded = torch.cat([torch.ones_like(z[:, :1]), z], dim=1)
    design, target = padded[:, first] * padded[:, second], (losses - losses.min()).clamp(max=1e100)
    spread = torch.linalg.pinv(design.T @ design, hermitian=True)
    solution = spread @ (design.T @ target)
    variance = (design @ solution - target).square().sum() / max(len(z) - len(first), 1)
    terms = z.new_zeros(n + 1, n + 1).index_put((first, second), solution)
    curvature, directions = torch.linalg.eigh((terms + terms.T)[1:, 1:])
    error = 2 * (variance * spread.diagonal()[first == second][1:].mean()).sqrt().item()
    return Bowl(directions.T @ axes, terms[0, 1:] @ directions, curvature, error)
