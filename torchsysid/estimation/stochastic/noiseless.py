"""The methods ``"gpo"`` and ``"spsa"`` on an ODE model, whose loss has no noise."""

from __future__ import annotations

import math
from collections.abc import Iterator

from torch import Tensor

from torchsysid.estimation.monitor import Finding
from torchsysid.estimation.random_search import PROGRESS
from torchsysid.estimation.stochastic.search import Searcher


def fit_without_noise(searcher: Searcher, method: str, batch_size: int | None) -> Finding:
    """Search until the loss has long stopped falling."""
    monitor, n = searcher.monitor, len(searcher.start)

    def rounds() -> Iterator[tuple[Tensor, float]]:
        search, most = searcher.new_search(), monitor.max_evaluations or 10 * searcher.allowance
        while monitor.evaluations < most:
            searcher.advance(search, monitor.remaining)
            yield search.points[search.losses.argmin()], search.losses.min().item()

    budget = monitor.max_evaluations or 20_000 * n
    steps = rounds() if method == "gpo" else searcher.steps(method, batch_size, budget)
    patience = 20 + 2 * n if method == "gpo" else 200 + 50 * n
    best, least, level, since = searcher.start, math.inf, math.inf, 0
    for step, (estimate, loss) in enumerate(steps):
        if batch_size is not None:  # only the whole data can judge
            loss = searcher.check(estimate[None]).item() if step % 10 == 0 else math.inf
        if loss < least:
            best, least = estimate, loss
            searcher.report(best, least)
        if least + PROGRESS * abs(least) < level:
            level, since = least, step
        if step - since > patience:
            return Finding(searcher.box.from_unit(best), True, f"the loss did not fall in {patience} steps")
    message = f"the budget of {monitor.evaluations} evaluations was spent before the fit converged"
    return Finding(searcher.box.from_unit(best), False, message)
