"""L-BFGS, for models with so many parameters that their curvature cannot be formed, such as large networks."""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor

from torchsysid.core.box import Box
from torchsysid.core.importing import library
from torchsysid.estimation.monitor import Finding, Monitor
from torchsysid.estimation.objective import Objective
from torchsysid.estimation.starts import Starts
from torchsysid.estimation.surface import Surface

#: The most free entries of one experiment for Levenberg-Marquardt, by engine.
MOST_ENTRIES = {"compiled": 300, "torch": 60}
ITERATIONS = 1000
#: A run has converged if it lowers the loss by less than this share.
SETTLED = 1e-3


def is_large(objective: Objective) -> bool:
    return objective.free.directions > MOST_ENTRIES[objective.engine.name]


def fit_large(objective: Objective, monitor: Monitor, seed: int | None) -> Finding:
    """From the model's values. With a seed: from the best of some draws, and over a growing horizon."""
    theta = objective.free.values()
    if seed is not None:
        surface = Surface(objective.loosened(1e-5, 10_000), monitor, complete=True)
        points = np.repeat(surface.point_of(theta[None]), min(32, monitor.remaining), axis=0)
        size = objective.free.directions
        starts = Starts(surface, points[0, 0, :size].copy(), np.random.default_rng(seed))
        points[1:, :, :size] = np.where(starts.weights, starts.centre, starts.draw(len(points)))[1:, None]
        theta = surface.whole_of(points)[surface.losses(points).argmin()]
        for share in (0.125, 0.25, 0.5):
            part = surface.objective.changed(schedule=objective.schedule.beginning(share))
            theta = _minimise(part, monitor, theta, 30, complete=False).theta
    return _minimise(objective, monitor, theta, ITERATIONS, complete=True)


def _stretch(box: Box, theta: Tensor) -> Tensor:
    """What the unit box is multiplied by, so that a step of 1 is large for each entry but not absurd.

    Open entries keep their own units: a weight's first value says nothing of how far it must move. Bounds far
    beyond an entry's size say nothing of it either.
    """
    closed = (box.width / (100 * theta.abs().clamp(min=1))).clamp(min=1)
    return torch.where(box.log, 1.0, torch.where((box.upper - box.lower).isfinite(), closed, box.width))


def _minimise(
    objective: Objective, monitor: Monitor, start: Tensor, iterations: int, complete: bool
) -> Finding:
    box = objective.free.box()
    best, lowest, stretch = start, math.inf, _stretch(box, start)

    def coordinates(theta: Tensor) -> np.ndarray:
        return (box.to_unit(theta) * stretch).cpu().numpy()

    def evaluate(point: np.ndarray) -> tuple[float, np.ndarray]:
        nonlocal best, lowest
        monitor.spend(1)
        theta = box.from_unit(torch.from_numpy(point).to(start.device) / stretch)
        value, gradient = objective.differentiable(theta)
        loss = float(value)
        if not math.isfinite(loss):  # the line search needs a number to turn back from
            return 10 * abs(lowest) + 1 if math.isfinite(lowest) else 0.0, np.zeros_like(point)
        if loss < lowest:
            best, lowest = theta, loss
        if complete:
            monitor.offer(theta, loss)
        slopes = gradient() * box.slope(theta) / stretch
        return loss, slopes.cpu().numpy()

    optimize, tolerance = library("scipy.optimize"), 1e-3 * objective.settings.rtol
    evaluate(coordinates(start))
    converged = not math.isfinite(lowest)
    # SciPy's tolerance is relative to the first loss, and its line search may give up, so it starts again.
    while iterations > 0 and not converged:
        before, size, stretch = lowest, abs(lowest) or 1.0, _stretch(box, best)
        end = optimize.minimize(
            lambda point, size=size: tuple(part / size for part in evaluate(point)),
            coordinates(best),
            jac=True,
            method="L-BFGS-B",
            bounds=optimize.Bounds(coordinates(box.lower), coordinates(box.upper)),
            options={"maxiter": iterations, "maxcor": 30, "ftol": tolerance, "gtol": 0},
        )
        iterations -= max(end.nit, 1)
        converged = end.status != 1 and before - lowest <= SETTLED * size
    if objective.engine.system.edged:
        return Finding(best, False, "L-BFGS cannot follow the edge of a distribution. Give it some tails")
    message = "no step can lower the loss further" if converged else "L-BFGS ran out of steps"
    return Finding(best, converged, message)
