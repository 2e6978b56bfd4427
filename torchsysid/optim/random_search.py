"""Adaptive random search as a ``torch.optim`` optimizer."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from torchsysid.core.options import optional_count
from torchsysid.optim.base import BoxOptimizer, Run
from torchsysid.optim.classic import classic_step
from torchsysid.optim.objective import Objective
from torchsysid.optim.search import LARGEST_QUADRATIC, Search


class AdaptiveRandomSearch(BoxOptimizer):
    """Minimises a loss without gradients, inside bounds, on whole data or on mini-batches.

    By default a step is one generation of ``Search``: random directions, whose shape is learnt from
    their losses, and a restart when a run is over. Every step scores the best point again, so losses
    of different batches are never compared.

    Args:
        params: tensors or parameter groups. A group may set ``lr``, ``bounds`` and ``scale``.
        lr: the first step, in the unit box. Later steps are multiples of it that adapt themselves.
        bounds: ``(lower, upper)`` for every tensor, on top of the bounds of a ``sysid.Parameter``.
        scale: ``"linear"`` or ``"log"``, as for ``sysid.Parameter``.
        directions: tried in each step. By default 13 for 2 entries, 33 for 5 and 91 for 10, which is
            enough to fit a quadratic; three times that where a run begins; and for
            more entries, ``4 + 3 ln n``.
        restart: whether to look for other minima after one is found.
        classic: take the steps of Panteleev and Letova (2005) instead: one direction a step, no shape
            and no restart.
        expansion, contraction, patience, min_lr: of the classic steps. The step grows by ``expansion``
            after a success, and shrinks by ``contraction`` after ``patience`` failures in a row (3 n by
            default). Below ``min_lr`` the search has converged, and a step only scores its point.
        seed: of the optimizer's own generator. ``None`` takes a fresh one from the system.
        distributed: whether to sum losses over the ranks of ``torch.distributed``, if it is running.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 0.3,
        *,
        bounds: tuple[Any, Any] | None = None,
        scale: str | None = None,
        directions: int | None = None,
        restart: bool = True,
        classic: bool = False,
        expansion: float = 1.618,
        contraction: float = 0.618,
        patience: int | None = None,
        min_lr: float = 1e-10,
        seed: int | None = None,
        distributed: bool = True,
    ) -> None:
        if classic and directions is not None:
            raise ValueError("the classic steps try one direction at a time. Leave out directions or classic")
        if not classic and (expansion, contraction, patience, min_lr) != (1.618, 0.618, None, 1e-10):
            raise ValueError(
                "expansion, contraction, patience and min_lr belong to the classic steps. Add classic=True"
            )
        if not 0 < contraction < 1 <= expansion:
            raise ValueError(f"expected 0 < contraction < 1 <= expansion, not {contraction} and {expansion}")
        super().__init__(
            params,
            lr=lr,
            bounds=bounds,
            scale=scale,
            seed=seed,
            distributed=distributed,
            directions=optional_count("directions", directions, 2),
            restart=bool(restart),
            classic=bool(classic),
            expansion=float(expansion),
            contraction=float(contraction),
            patience=optional_count("patience", patience),
            min_lr=float(min_lr),
        )

    def _advance(self, run: Run, objective: Objective) -> Tensor | float:
        return self._classic(run, objective) if self.options["classic"] else self._generation(run, objective)

    def _generation(self, run: Run, objective: Objective) -> Tensor:
        directions, restart = self.options["directions"], self.options["restart"]
        search = Search(
            run["points"] if run else objective.start[None],
            objective.lower,
            objective.upper,
            step=objective.lr,
            directions=directions,
            generator=objective.generator,
            restart=restart,
            survey=restart and directions is None and len(objective.lr) <= LARGEST_QUADRATIC,
            state=run or None,
        )
        if run and objective.moved:
            search.move_to(objective.start[None])
        before = search.points
        try:
            search.step(objective, rescore=True)
        finally:
            run.update(search.saved())
            if not torch.equal(run["points"], before):
                objective.estimate = run["points"][0]
        return search.losses[0]

    def _classic(self, run: Run, objective: Objective) -> float:
        if not run:
            run.update(point=objective.start, step=1.0, failures=0)
        elif objective.moved:
            run["point"] = objective.start
        if run["step"] * objective.lr.max() < self.options["min_lr"]:
            return objective(run["point"][None]).item()
        options = {name: self.options[name] for name in ("expansion", "contraction", "patience")}
        return classic_step(run, objective, **options)

    def _salvage(self, run: Run, objective: Objective, points: Tensor, losses: Tensor) -> None:
        if self.options["classic"] or run["memory"][0] > 1:
            return
        # A generation's first call begins with the best point. By its second, run has that one's loss.
        record = losses[0] if torch.equal(points[0], run["points"][0]) else run["losses"][0]
        best = int(losses.argmin())
        if losses[best] < record:
            run.update(points=points[best][None], losses=losses[best][None])
            objective.estimate = points[best]
