"""The classic adaptive random search of Panteleev and Letova (2005)."""

from __future__ import annotations

from typing import Any

import torch

from torchsysid.optim.objective import Objective


def classic_step(
    run: dict[str, Any], objective: Objective, *, expansion: float, contraction: float, patience: int | None
) -> float:
    """Try one direction, and return the loss of the point that results.

    ``run["step"]`` is the step in multiples of ``lr``. The point x, the trial y and the longer move z
    are all scored on this step's data, and a move that leaves the box is cut back to its surface.
    """
    x = run["point"]
    direction = torch.randn(x.shape, generator=objective.generator, dtype=x.dtype, device=x.device)
    move = run["step"] * objective.lr * direction / direction.norm()
    y = (x + move).clamp(objective.lower, objective.upper)
    at_x, at_y = objective(torch.stack([x, y])).tolist()
    if at_y < at_x:
        z = (x + expansion * (y - x)).clamp(objective.lower, objective.upper)
        at_z = objective(z[None]).item()
        if at_z < at_x:
            run.update(point=z, step=run["step"] * expansion, failures=0)
            objective.estimate = z
            return at_z
    run["failures"] += 1
    if run["failures"] >= (patience or 3 * len(x)):
        run.update(step=run["step"] * contraction, failures=0)
    return at_x
