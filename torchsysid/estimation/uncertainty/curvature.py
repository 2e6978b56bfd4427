"""The curvature of an ODE problem's loss at its estimate, as precisely as the solver gives it."""

from __future__ import annotations

import numpy as np

from torchsysid.estimation.surface import Surface
from torchsysid.estimation.uncertainty.covariance import roots, squares
from torchsysid.ode.engine import STORED

#: The solver's tolerance here, at which a flat direction stands out from its error.
RTOL = 1e-10


def precisely(surface: Surface, point: np.ndarray) -> tuple[Surface, np.ndarray, np.ndarray]:
    """The surface at ``RTOL`` if the solver manages that, and each job's gradient and curvature on it."""
    settings = surface.objective.settings
    tight = surface.on_part(settings=settings._replace(rtol=min(settings.rtol, RTOL)))
    for candidate in (tight, surface):
        loss, gradient, curvature = candidate.expansions(point[None])
        if np.isfinite(loss[0]):
            return candidate, gradient[0], curvature[0]
    return surface, np.zeros_like(gradient[0]), np.zeros_like(curvature[0])


def observed(surface: Surface, point: np.ndarray, fisher: np.ndarray, root: np.ndarray) -> np.ndarray | None:
    """What turns the root for Fisher's information into that for the Hessian, unless the loss has none."""
    own = surface.objective.free.own
    alone = surface.summed(fisher.diagonal(axis1=1, axis2=2)) ** -0.5  # each entry's error, the others held
    step = np.fmin(1e-3 * alone, 1e-4 * magnitudes(surface, point[:, : len(own)]))
    used = np.asarray(root.any(axis=1))
    used[:, ~own] = used[:, ~own].any(axis=0)
    corrections = []
    for hessian in (_hessian(surface, point, step), _hessian(surface, point, 4 * step)):
        if not np.isfinite(hessian).all():
            return None
        correction, flat = roots(root.mT @ hessian @ root, own, ~used)
        if flat.any():
            return None
        corrections.append(correction)
    # At a kink, as in a Laplace likelihood, differences see a curvature that depends on their step.
    return corrections[0] if np.allclose(squares(corrections[0]), squares(corrections[1]), rtol=0.2) else None


def _hessian(surface: Surface, point: np.ndarray, step: np.ndarray) -> np.ndarray:
    """``[J, D, D]`` from differences of each job's gradient. NaN if the model fails."""
    (lower, upper, _, _), size = surface.limits, step.shape[1]
    ends = np.clip([point[:, :size] + step, point[:, :size] - step], lower, upper)
    points = np.tile(point, (2, size, 1, 1))
    for k in range(size):
        points[:, k, :, k] = ends[..., k]
    parts = np.array_split(points.reshape(-1, *point.shape), min(2 * size, 1 + points.size * size // STORED))
    losses, gradients = map(
        np.concatenate, zip(*(surface.expansions(part)[:2] for part in parts), strict=True)
    )
    hessian = (gradients[:size] - gradients[size:]).transpose(1, 2, 0) / (ends[0] - ends[1])[:, None, :]
    return np.where(np.isfinite(losses).all(), (hessian + hessian.mT) / 2, np.nan)


def magnitudes(surface: Surface, values: np.ndarray) -> np.ndarray:
    """A large change in each of the free local entries."""
    _, _, log, width = surface.limits
    return np.where(log, values, np.minimum(width, np.abs(values) + 0.01 * width))
