"""Simultaneous perturbation stochastic approximation (Spall, 1992)."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from torchsysid.optim.base import BoxOptimizer, Run
from torchsysid.optim.fold import MARGIN, Fold
from torchsysid.optim.objective import Objective

GAIN_DECAY, PERTURBATION_DECAY = 0.602, 0.101  # Spall's exponents


class SPSA(BoxOptimizer):
    """Minimises a noisy loss by perturbing all entries at once, each up or down at random.

    By default the gains set themselves, at about four evaluations a step. The point and its two perturbations
    give the slope and the curvature, whose ratio is the move. A fourth evaluation refuses a move that
    is worse. The perturbation is kept just long enough to show the curvature through the noise, and
    the moves fade only while the noise is larger than what they gain. It is a local method.

    Args:
        params: tensors or parameter groups. A group may set ``lr``, ``bounds`` and ``scale``.
        lr: the longest first move of an entry, in the unit box.
        bounds: ``(lower, upper)`` for every tensor, on top of the bounds of a ``sysid.Parameter``.
        scale: ``"linear"`` or ``"log"``, as for ``sysid.Parameter``.
        gains: ``(c, A)`` for the textbook method instead, at two evaluations a step. Step k = 0, 1, ...
            perturbs by ``c / (1 + k)^0.101`` and has the gain ``lr / (1 + A + k)^0.602``.
        seed: of the optimizer's own generator. ``None`` takes a fresh one from the system.
        distributed: whether to sum losses over the ranks of ``torch.distributed``, if it is running.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 0.2,
        *,
        bounds: tuple[Any, Any] | None = None,
        scale: str | None = None,
        gains: tuple[float, float] | None = None,
        seed: int | None = None,
        distributed: bool = True,
    ) -> None:
        if gains is not None:
            if np.shape(gains) != (2,) or not (gains[0] > 0 and gains[1] >= 0):
                raise ValueError(
                    f"gains must be (c, A) with c > 0 and A >= 0, as in (0.04, 135), not {gains!r}"
                )
            gains = float(gains[0]), float(gains[1])
        super().__init__(
            params, lr=lr, bounds=bounds, scale=scale, seed=seed, distributed=distributed, gains=gains
        )

    def _advance(self, run: Run, objective: Objective) -> float:
        if not run:
            run.update(steps=0, fading=0, perturbation=0.25, reach=1.0, noise=0.0, loss=math.inf)
        if objective.moved or "point" not in run:
            run.update(point=objective.start, loss=math.inf)
        coins = torch.randint(2, run["point"].shape, generator=objective.generator, device="cpu")
        signs = 2 * coins.double() - 1
        if self.options["gains"] is None:
            return _adaptive_step(run, objective, signs)
        return _textbook_step(run, objective, signs, *self.options["gains"])


def _textbook_step(run: Run, objective: Objective, signs: Tensor, size: float, stability: float) -> float:
    """One step with fixed gain sequences. Returns the mean of its two losses."""
    point, k = run["point"], run["steps"]
    perturbation = signs * size / (1 + k) ** PERTURBATION_DECAY
    probes = torch.stack([point + perturbation, point - perturbation]).clamp(objective.lower, objective.upper)
    losses = objective(probes)
    if losses.isfinite().all():
        gradient = (losses[0] - losses[1]) / (probes[0] - probes[1])
        point = point - objective.lr / (1 + stability + k) ** GAIN_DECAY * gradient
    elif losses.isfinite().any():
        point = probes[losses.argmin()]
    run["point"] = objective.estimate = point.clamp(objective.lower, objective.upper)
    run["steps"] += 1
    return losses.mean().item()


def _adaptive_step(run: Run, objective: Objective, signs: Tensor) -> float:
    """One step along ``signs``. Lengths are in multiples of ``lr``. Returns the resulting point's loss."""
    point, size = run["point"], run["perturbation"]
    inside = torch.minimum(point - objective.lower, objective.upper - point) > MARGIN
    if run["steps"] % 2 and inside.any():  # entries that press on a bound would always hold the others back
        signs = signs * inside
    fold = Fold(objective.lower.numpy(), objective.upper.numpy())
    origin, line = fold.inverse(point.numpy()), (signs * objective.lr).numpy()

    def at(*lengths: float) -> Tensor:
        with np.errstate(invalid="ignore"):  # open ends
            return torch.from_numpy(fold(origin + np.outer(lengths, line)))

    here, ahead, behind = objective(torch.cat([point[None], at(size, -size)])).tolist()
    drift = abs(here - run["loss"]) if math.isfinite(here - run["loss"]) else 0.0
    run.update(loss=here, steps=run["steps"] + 1)
    if min(ahead, behind) == math.inf:  # look further for a point that works, or closer to one that does
        run["perturbation"] = min(2 * size, 100.0) if here == math.inf else max(size / 2, 1e-9)
        return here

    slope, bend = (ahead - behind) / 2, ahead + behind - 2 * here
    length = math.copysign(_plan(run, abs(slope), bend, drift), behind - ahead)
    # So close to the point, whatever the parabola misses is noise. A seeded simulation's shows up too.
    trials = at(length, size / 100) if run["steps"] % 4 == 1 else at(length)
    there, *beside = objective(trials).tolist()
    if beside and math.isfinite(miss := beside[0] - here - slope / 100 - bend / 2e4):
        run["noise"] += max(0.3, 4 / (3 + run["steps"])) * (abs(miss) - run["noise"])
    if there < here:
        run.update(point=trials[0], loss=there, reach=max(min(2 * run["reach"], 1.0), 2 * abs(length)))
        objective.estimate = trials[0]
    elif there > here + 3 * run["noise"] and abs(length) > size:
        run["reach"] = abs(length) / 2
    return run["loss"]


def _plan(run: Run, slope: float, bend: float, drift: float) -> float:
    """How far to go downhill. Also sets the next perturbation.

    Args:
        slope, bend: the loss's first and second difference over one perturbation.
        drift: how much the same point's loss has changed since the last step, with its noise or batch.
    """
    size = run["perturbation"]
    if not math.isfinite(bend):
        run["perturbation"] = min(max(0.7 * size, 1e-9), 0.5)
        return size
    noise = run["noise"] + 1e-7 * abs(run["loss"]) + 1e-300  # at least the rounding of a float32 loss
    length = size * slope / max(bend, 2 * noise)
    if bend < -2 * noise:  # on a ridge
        length = max(length, size)
    length = min(length, run["reach"])
    run["fading"] += slope * length / size < max(run["noise"], drift)
    length /= (1 + run["fading"] / 10) ** GAIN_DECAY
    wanted = max(size * math.sqrt(20 * noise / max(abs(bend), noise)), length / 2)
    run["perturbation"] = min(max(size * (wanted / size) ** 0.3, size / 2, 1e-9), 0.5)
    return length
