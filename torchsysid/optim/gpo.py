"""Gaussian process optimisation as a ``torch.optim`` optimizer."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from torchsysid.core.options import optional_count
from torchsysid.optim.base import BoxOptimizer, Run
from torchsysid.optim.gaussian_process.search import Search, Settings
from torchsysid.optim.objective import Objective

_MOST_ENTRIES = 1000


class GPO(BoxOptimizer):
    """Minimises a noisy, costly loss of a few parameters through a Gaussian process model of it.

    The method is that of Dahlin and Lindsten (2014), "Particle filter-based Gaussian process optimisation
    for parameter inference": evaluate where the confidence bound is best, and take the optimum of the
    posterior mean as the estimate, or the best evaluation for as long as the noise is negligible. The
    first step scores an initial design, each later one ``population`` points. It is meant for up to
    about ten parameters.

    ``GPO(params, zoom=False, population=1, initial=20, debias=False)`` is the plain published loop.

    Args:
        params: tensors or parameter groups.
        lr: how far in the unit box a trial may lie from the estimate. The default reaches the whole box.
        population: points in a step, by default ``n + 2`` and between 4 and 12.
        initial: points in the initial design, by default ``3 n + 6``.
        confidence: standard deviations in the confidence bound.
        zoom: whether the process follows the best points and plays down high losses. Without that it
            cannot see differences that are small beside the loss's range over the box. A search that
            has zoomed in to rounding error starts afresh, and the model keeps the best result.
        debias: whether the loss is minus the log of an unbiased estimate, and so lies half its variance
            too high. By default true for the closure of a ``StateSpace`` problem and false otherwise.
        bounds, scale, seed, distributed: as for all optimizers of this package.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1.0,
        *,
        population: int | None = None,
        initial: int | None = None,
        confidence: float = 1.96,
        zoom: bool = True,
        debias: bool | None = None,
        bounds: tuple[Any, Any] | None = None,
        scale: str | None = None,
        seed: int | None = None,
        distributed: bool = True,
    ) -> None:
        if not 0 <= confidence < math.inf:
            raise ValueError(f"confidence counts standard deviations and must be 0 or more, not {confidence}")
        super().__init__(
            params,
            lr=lr,
            bounds=bounds,
            scale=scale,
            seed=seed,
            distributed=distributed,
            population=optional_count("population", population),
            initial=optional_count("initial", initial),
            confidence=float(confidence),
            zoom=bool(zoom),
            debias=None if debias is None else bool(debias),
        )

    def _advance(self, run: Run, objective: Objective) -> float:
        settings = self._settings(objective)
        if not run:
            run["search"] = vars(self._new_search(objective.start, objective, settings))
        search = Search(**run["search"])
        if search.exhausted:
            run["best"] = list(_better(run, search))
            search = self._new_search(run["best"][0], objective, settings)
            search.queue = search.queue[1:]  # the old answer would draw the new search to itself
        elif objective.moved:
            search.queue = torch.cat([objective.start[None], search.queue])
        search.queue = search.queue.clamp(search.estimate - objective.lr, search.estimate + objective.lr)
        if not len(search.queue):
            search.queue = search.estimate[None]
        run["search"] = vars(search).copy()

        # Kept before the model is fitted, so that an interrupt there loses no evaluation.
        self._salvage(run, objective, search.queue, objective(search.queue))
        points, losses = run["scored"]
        search.tell(points, losses, settings, objective.generator)
        run.update(search=vars(search), scored=[])
        objective.estimate, loss = _better(run, search)
        return loss

    def _salvage(self, run: Run, objective: Objective, points: Tensor, losses: Tensor) -> None:
        run["search"]["queue"] = run["search"]["queue"][len(points) :]
        if run.get("scored"):
            points, losses = torch.cat([run["scored"][0], points]), torch.cat([run["scored"][1], losses])
        run["scored"] = [points, losses]
        if run["search"]["loss"] == math.inf and "best" not in run and losses.isfinite().any():
            objective.estimate = points[losses.argmin()]

    def _settings(self, objective: Objective) -> Settings:
        options = {name: self.options[name] for name in Settings.__dataclass_fields__}
        if options["debias"] is None:
            options["debias"] = getattr(objective.closure, "filtered", False)
        return Settings(**options)

    def _new_search(self, start: Tensor, objective: Objective, settings: Settings) -> Search:
        if len(start) > _MOST_ENTRIES:
            raise ValueError(
                f"GPO is meant for about ten parameters and takes {_MOST_ENTRIES} at most, but got "
                f"{len(start)}. Fix some with requires_grad_(False), or use SPSA or AdaptiveRandomSearch"
            )
        return Search.begin(
            start, objective.lower, objective.upper, settings, objective.generator, objective.lr
        )


def _better(run: Run, search: Search) -> tuple[Tensor, float]:
    """The estimate and loss of the search under way, or of the best finished one."""
    if "best" in run and run["best"][1] <= search.loss:
        return run["best"][0], run["best"][1]
    return search.estimate, search.loss
