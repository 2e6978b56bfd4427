"""Search each experiment's own parameters apart from the others'."""

from __future__ import annotations

import numpy as np

from torchsysid.estimation.effort import ROUGH, Effort, agreeing
from torchsysid.estimation.marquardt import Descent, descend
from torchsysid.estimation.starts import Starts
from torchsysid.estimation.surface import Surface


def fit_separately(surface: Surface, best: Descent, starts: Starts, effort: Effort) -> Descent:
    """Give each experiment new starts for its own entries, and fit all together again while that helps."""
    for _ in range(4):
        if not np.isfinite(best.losses[0]):
            break
        point = _best_for_each(surface, _new_starts(surface, best.points[0], starts, min(8, effort.starts)))
        before, best = best, descend(surface, point[None], iterations=effort.iterations, tolerance=ROUGH)
        if agreeing(surface, np.append(before.losses, best.losses))[0]:
            break
    return best


def _new_starts(surface: Surface, point: np.ndarray, starts: Starts, tries: int) -> np.ndarray:
    """``[J, tries, local entries]``: each job's own entries as they are, as other jobs have them, and drawn."""
    count, size, own = len(point), starts.size, surface.objective.free.own
    points = np.repeat(point[:, None], tries, axis=1)
    others = point[starts.rng.integers(count, size=(count, tries)), :size]
    drawn = starts.draw(count * tries)[starts.rng.permutation(count * tries)].reshape(others.shape)
    new = np.where((np.arange(tries) < tries // 3)[:, None], others, drawn)
    points[:, 1:, :size] = np.where(own, new, points[..., :size])[:, 1:]
    return points


def _best_for_each(surface: Surface, starts: np.ndarray) -> np.ndarray:
    """The point of each job's best local fit, with the shared entries held."""
    (count, tries), own = starts.shape[:2], surface.objective.free.own
    points, jobs = starts.reshape(count * tries, 1, -1), np.repeat(surface.jobs, tries)[:, None]
    late = np.arange(len(points)) % tries >= tries - 2  # these follow a growing horizon
    for share in (0.125, 0.25, 0.5):
        if share * surface.objective.schedule.counts.max() > own.sum() + 1 and tries > 2:
            part = surface.beginning(share)
            points[late] = descend(
                part, points[late], jobs=jobs[late], held=~own, iterations=8, tolerance=ROUGH
            ).points
    ends = descend(surface, points, jobs=jobs, held=~own, iterations=30, tolerance=ROUGH)
    winners = ends.losses.reshape(count, tries).argmin(axis=1) + tries * np.arange(count)
    return ends.points[winners, 0]
