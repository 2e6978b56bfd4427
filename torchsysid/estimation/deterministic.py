"""The methods ``"auto"`` and ``"local"`` for ODE and DAE models."""

from __future__ import annotations

from functools import partial

import numpy as np

from torchsysid.estimation.attempt import Attempt
from torchsysid.estimation.effort import agreeing
from torchsysid.estimation.hardening import harden, is_blocked, softened
from torchsysid.estimation.marquardt import Descent, descend
from torchsysid.estimation.monitor import Finding, Monitor
from torchsysid.estimation.objective import Objective
from torchsysid.estimation.quasi_newton import fit_large, is_large
from torchsysid.estimation.surface import Surface

MAX_ATTEMPTS = 8
BLOCKED = (
    "the fit stopped beside values at which the model fails or a measurement is impossible, and better ones may "
    "lie along that edge. Give the distribution some tails, or try method='random_search'"
)


def fit_globally(objective: Objective, monitor: Monitor, seed: int, batch_size: int | None) -> Finding:
    """Attempts until enough starts agree on the best loss, then a precise local fit from the best ends."""
    if is_large(objective):
        return fit_large(objective, monitor, seed)
    surface = Surface(objective, monitor, complete=True)
    own, budget = surface.point_of(objective.free.values()[None])[0], monitor.remaining
    attempts: list[Descent] = []
    spent = monitor.evaluations
    for outcome in monitor.in_turn(partial(_attempt, own, seed, batch_size, budget), objective, MAX_ATTEMPTS):
        attempts.append(Descent(*outcome))
        if _settled(surface, attempts) or monitor.remaining < 1.5 * (monitor.evaluations - spent):
            break
        spent = monitor.evaluations
    ends = Descent.joined(attempts)
    if surface.edged:
        return _finish_on_edges(surface, ends.best(1 if len(own) > 1 else 4).points)
    if not np.isfinite(ends.losses).any():
        return _finish(surface, own[None])
    agreed = agreeing(surface, ends.losses)
    finding = _finish(
        surface,
        ends.best(min(int(agreed.sum()), 1 if len(own) > 1 or objective.engine.slowness else 4)).points,
        1e-6,
    )
    # The best ends may lie on an edge that the precise solver sees as failure.
    if not np.isfinite(finding.ends[0]):
        others = ends.best(64).points
        finding = _finish(surface, others[[surface.losses(others).argmin()]])
    return finding._replace(ends=tuple(np.sort(ends.losses).tolist()), agreed=int(agreed.sum()))


def _attempt(
    own: np.ndarray,
    seed: int,
    batch_size: int | None,
    budget: int,
    objective: Objective,
    monitor: Monitor,
    number: int,
) -> Descent:
    """It may run on a worker, or be read from a checkpoint."""
    surface = Surface(objective, monitor, complete=True)
    if surface.edged:
        surface = Surface(softened(objective), monitor, sample=True)
    return Attempt(surface, own, seed, number, batch_size, budget).run()


def _settled(surface: Surface, attempts: list[Descent]) -> bool:
    """Whether a further attempt is unlikely to do better."""
    agreed = agreeing(surface, np.concatenate([attempt.losses for attempt in attempts]))
    found_it = agreeing(surface, np.array([attempt.losses.min() for attempt in attempts])).sum()
    slow = surface.objective.engine.slowness > 0 or surface.objective.free.directions > 30
    if slow and (agreed.sum() > 1 or len(attempts) > 1) and agreed.any():
        return True
    return bool((agreed.mean() > 0.4 and agreed.sum() >= 8) or found_it >= (2 if agreed.mean() > 0.15 else 3))


def fit_locally(objective: Objective, monitor: Monitor) -> Finding:
    """From the model's own values alone."""
    if is_large(objective):
        return fit_large(objective, monitor, None)
    surface = Surface(objective, monitor, complete=True)
    finish = _finish_on_edges if surface.edged else _finish
    return finish(surface, surface.point_of(objective.free.values()[None]))


def _finish(surface: Surface, starts: np.ndarray, damping: float = 1e-2) -> Finding:
    end = descend(surface, starts, race=True, damping=damping).best(1)
    if surface.likelihood and end.converged[0] and is_blocked(surface, end.points[0]):
        return _finding(surface, end)._replace(converged=False, message=BLOCKED)
    return _finding(surface, end)


def _finish_on_edges(surface: Surface, starts: np.ndarray) -> Finding:
    return _finding(surface, harden(surface, starts).best(1))


def _finding(surface: Surface, end: Descent) -> Finding:
    message = "no step can lower the loss further" if end.converged[0] else "the local fit ran out of steps"
    return Finding(
        surface.whole_of(end.points)[0], bool(end.converged[0]), message, (float(end.losses[0]),), 1
    )
