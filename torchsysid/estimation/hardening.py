"""Local fits of a likelihood whose optimum lies on an edge of its support. ``models.edges`` has the method."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from torchsysid.estimation.marquardt import Descent, descend
from torchsysid.estimation.objective import Objective
from torchsysid.estimation.surface import Surface
from torchsysid.models.edges import margin

#: The hardness at which the box is searched, and that of each later stage.
SOFT, STAGES = 10.0, 10.0 ** np.arange(1, 15)
#: The last stage's margins cost about this much log-likelihood.
COST = 1e-2


def softened(objective: Objective, hardness: float = SOFT) -> Objective:
    """With the edges as penalties. A likelihood has no other use for the weights of its measurements."""
    schedule = replace(objective.schedule, rows=objective.schedule.rows.clone())
    schedule.measurements()[1].mul_(hardness)
    return objective.changed(schedule=schedule)


def harden(surface: Surface, starts: np.ndarray, **options: Any) -> Descent:
    """``descend`` from starts that may be impossible, through ever harder penalties. The losses are exact."""
    jobs, points = options.get("jobs"), starts
    count = surface.sizes[0][surface.jobs if jobs is None else jobs].sum(axis=-1).max()
    for hardness in STAGES:
        stage = Surface(softened(surface.objective, hardness), surface.monitor)
        points, penalised, converged = descend(stage, points, **options)
        losses = surface.losses(points, jobs)
        if count * margin(hardness) < COST and (np.isfinite(losses) == np.isfinite(penalised)).all():
            break
    # Where the density is infinite at an edge, even a thin margin changes the loss.
    if (np.isfinite(losses) & ~np.isclose(losses, penalised, rtol=0, atol=COST)).any():
        points, losses, converged = descend(surface, points, **options)
    return Descent(points, losses, converged & np.isfinite(losses))


@np.errstate(all="ignore")
def is_blocked(surface: Surface, point: np.ndarray) -> bool:
    """Whether a likelihood still rises towards values, right beside ``point``, at which it has no density."""
    (lower, upper, _, _), size = surface.limits, surface.objective.free.directions
    _, (gradient,), (curvature,) = surface.expansions(point[None])
    pull, stiffness = (surface.summed(part) for part in (gradient, curvature.diagonal(axis1=1, axis2=2)))
    trials = np.repeat(point[None], size, axis=0)
    moved = np.clip(point[:, :size] - 1e-3 * np.nan_to_num(pull / stiffness), lower, upper)
    trials[np.arange(size), :, np.arange(size)] = moved.T
    promising = (pull**2 > COST * stiffness).any(axis=0)
    return bool(promising.any() and np.isinf(surface.losses(trials[promising])).any())
