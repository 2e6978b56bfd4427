"""Look over the whole box for a narrow optimum, with many cheap and rough losses."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from torchsysid.optim.gaussian_process.search import sobol

_CLIMBERS = 12
#: The standard deviation of a climber's moves in each round, as a share of the box.
_STEPS = (0.1, 0.05, 0.03, 0.015)


def survey(
    loss: Callable[[Tensor], Tensor], low: Tensor, high: Tensor, count: int, generator: torch.Generator
) -> Tensor:
    """Promising points, ``[climbers, n]``, from about ``count`` losses between ``low`` and ``high``.

    Half of them fill the box. From the best of those, climbers go on, each by itself: a point on the
    flank of a narrow optimum is at first worse than many in a wide one.
    """
    n = len(low)
    points = torch.lerp(low, high, sobol(max(count // 2, _CLIMBERS), n, generator))
    losses, best = loss(points).topk(_CLIMBERS, largest=False)
    points, climbers = points[best], torch.arange(_CLIMBERS, device="cpu")
    tries = max(count // (2 * _CLIMBERS * len(_STEPS)), 1)
    for step in _STEPS:
        moves = points.new_empty(_CLIMBERS, tries, n).normal_(generator=generator)
        # Moving only some entries lets those with wide optima improve while one sits in a narrow one.
        moves *= torch.empty_like(moves).uniform_(generator=generator) < 0.6
        trials = (points[:, None] + step * (high - low) * moves).clamp(low, high)
        found, chosen = loss(trials.flatten(0, 1)).view(_CLIMBERS, tries).min(dim=1)
        points = torch.where((found < losses)[:, None], trials[climbers, chosen], points)
        losses = torch.minimum(found, losses)
    return points
