"""The method ``"random_search"``: the adaptive random search alone, with no local finish."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from torchsysid.estimation.monitor import Finding, Monitor, Stop
from torchsysid.estimation.objective import Batch, Objective
from torchsysid.optim.search import Search, default_directions

SEARCHERS = 4
#: Evaluations for each free entry, unless the caller sets a budget.
BUDGET = 20_000
#: An improvement counts if it is more than this share of the loss.
PROGRESS = 1e-6


def search_randomly(objective: Objective, monitor: Monitor, seed: int, batch_size: int | None) -> Finding:
    """Search from the model's values and from random points, until the best loss has long stopped falling."""
    rng, generator = np.random.default_rng(seed), torch.Generator().manual_seed(seed)
    box, own = objective.free.box(), objective.free.values()
    budget = BUDGET * len(own) if monitor.max_evaluations is None else monitor.remaining
    count = 1 if objective.engine.slowness > 1 or budget < 200 * default_directions(len(own)) else SEARCHERS
    drawn = torch.rand(count - 1, len(own), generator=generator, dtype=torch.float64).to(own.device)
    starts = torch.cat([box.to_unit(own)[None], drawn])
    search = Search(starts, box.to_unit(box.lower), box.to_unit(box.upper), step=0.3, generator=generator)

    def score(unit: Tensor, batch: Batch | None) -> Tensor:
        monitor.spend(len(unit))
        theta = box.from_unit(unit)
        losses = objective.on(batch).losses(theta)
        if batch is None:
            monitor.offer(theta[losses.argmin()], float(losses.min()))
        return losses

    def passes() -> Iterator[Batch | None]:
        while batch_size is not None:
            yield from objective.batches(batch_size, rng)
        yield from itertools.repeat(None)

    level, since, patience = math.inf, 0, 60 + 10 * len(own)
    for generation, batch in enumerate(passes()):
        search.step(lambda unit, batch=batch: score(unit, batch), rescore=batch is not None)  # type: ignore[misc]
        nearly_spent = monitor.remaining < 2 * count * (search.directions + 8)
        if batch is not None and (generation % 10 == 0 or nearly_spent):
            score(search.points, None)  # only the whole data can judge
        if monitor.loss + PROGRESS * abs(monitor.loss) < level:
            level, since = monitor.loss, generation
        if generation - since > patience:
            break
        if monitor.evaluations > budget:
            raise Stop(f"the search was still improving after {monitor.evaluations} evaluations")
    theta = own if monitor.best is None else monitor.best
    return Finding(theta, True, f"the best loss did not fall in {patience} generations")
