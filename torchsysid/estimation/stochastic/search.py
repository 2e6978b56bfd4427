"""Run GPO, SPSA or the random search on a problem's losses, within the budget of a fit."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchsysid import optim
from torchsysid.core.box import Box
from torchsysid.core.parameter import Parameter
from torchsysid.estimation.monitor import Monitor
from torchsysid.estimation.problem import Problem
from torchsysid.estimation.stochastic.repeats import MOST_NOISE, RUNS, Repeats, add_particles
from torchsysid.estimation.stochastic.survey import survey
from torchsysid.models.ode import ODE
from torchsysid.optim.gaussian_process.search import Search, Settings


class Searcher:
    """What the searches share. Points are in unit coordinates, on the CPU.

    Attributes:
        allowance: the evaluations that one GPO search of a likelihood should need.
        trail: ``(evaluations, physical values)`` of each estimate so far.
        quiet: whether to report no estimates, because an earlier search has left a better-founded one.
    """

    def __init__(self, problem: Problem, monitor: Monitor, seed: int) -> None:
        self.problem, self.monitor, self.seed = problem, monitor, seed
        self.generator = torch.Generator().manual_seed(seed)
        box = problem.free.box()
        self.box = Box.around(problem.free.values().cpu(), box.lower, box.upper, box.log)
        self.lower, self.upper = self.box.to_unit(self.box.lower), self.box.to_unit(self.box.upper)
        self.start = self.box.to_unit(problem.free.values().cpu())
        self.filtered = not isinstance(problem.model, ODE)
        self.settings = Settings(debias=self.filtered)
        n = len(self.start)
        self.allowance = min(max(100, 40 * n + 2 * n * n), 3000)
        self.trail: list[tuple[int, Tensor]] = []
        self.quiet = False
        self.latest: Search | None = None

    def score(self, points: Tensor, batch: Any = None) -> Tensor:
        """Losses that count against the budget."""
        self.monitor.spend(len(points))
        return self.problem.losses(self.box.from_unit(points), batch).cpu()

    def check(self, points: Tensor) -> Tensor:
        """Losses that only judge an estimate, and do not count."""
        self.monitor.spend(0)
        return self.problem.losses(self.box.from_unit(points)).cpu()

    def noise_at(self, point: Tensor) -> float:
        """A quick look at the standard deviation of the filter."""
        return Repeats(self.check(point.expand(RUNS // 3, -1))).noise

    def report(self, estimate: Tensor, loss: float) -> None:
        """Make this the estimate so far. Under noise a later one is better, whatever its loss."""
        if loss < math.inf and not self.quiet:
            theta = self.box.from_unit(estimate)
            self.trail.append((self.monitor.evaluations, theta))
            self.monitor.loss = math.inf
            self.monitor.offer(theta.to(self.problem.free.device), loss)

    def new_search(self, reach: float = 1.0, start: Tensor | None = None) -> Search:
        start = self.start if start is None else start
        return Search.begin(start, self.lower, self.upper, self.settings, self.generator, reach)

    def best_surveyed(self) -> tuple[Tensor, float]:
        """The best point of a survey of the box, and its loss.

        The survey's filters have a tenth of the particles, and count against the budget in proportion.
        """
        likelihood, particles = self.problem.filter, self.problem.filter.particles
        few = max(particles // 10, min(particles, 30))

        def rough(points: Tensor) -> Tensor:
            self.monitor.spend(math.ceil(len(points) * few / particles))
            return self.check(points)

        low, high = self.lower.clamp(min=0), self.upper.clamp(max=1)  # an open end reaches no further
        likelihood.particles = few
        try:
            points = survey(rough, low, high, self.allowance * particles // few, self.generator)
        finally:
            likelihood.particles = particles
        losses = self.score(points)
        return points[losses.argmin()], losses.min().item()

    def advance(self, search: Search, most: int) -> None:
        """One round of GPO, of ``most`` evaluations or fewer."""
        points = search.queue[:most]
        search.tell(points, self.score(points), self.settings, self.generator)
        self.latest = search
        if self.filtered:
            self.report(search.estimate, search.loss)

    def climb(self, search: Search, count: int) -> Search:
        """GPO on a filter for ``count`` evaluations. If noise halts it, it goes on with more particles."""
        monitor, losses = self.monitor, []
        end = monitor.evaluations + min(count, monitor.remaining)
        while monitor.evaluations < end:
            self.advance(search, end - monitor.evaluations)
            losses.append(search.loss)
            if self._drowned(search, losses) and add_particles(self.problem, self.noise_at(search.estimate)):
                search = search.afresh() if math.isfinite(search.loss) else self.new_search()
                end = max(end, monitor.evaluations + min(2 * self.allowance // 3, monitor.remaining))
                losses = []
        return search

    def steps(self, method: str, batch_size: int | None, count: int) -> Iterator[tuple[Tensor, float]]:
        """The estimate and its loss after each step of an optimizer, for ``count`` evaluations at most."""
        unit = Parameter(self.start, bounds=(self.lower, self.upper), scale="linear")
        kind = optim.SPSA if method == "spsa" else optim.AdaptiveRandomSearch
        optimizer = kind([unit], seed=self.seed, distributed=False)
        end = self.monitor.evaluations + min(count, self.monitor.remaining)
        while True:
            for batch in itertools.repeat(None) if batch_size is None else self.problem.batches(batch_size):
                try:
                    loss = optimizer.step(_Closure(self, batch, end))
                except _Spent:
                    return
                assert loss is not None
                yield unit.detach().clone(), loss.item()

    def _drowned(self, search: Search, losses: list[float]) -> bool:
        """Whether the search has stalled in noise, early enough for more particles to help.

        Far from the optimum a filter is noisy with any number of them, so noise alone is no reason.
        """
        if len(losses) < 4 or len(search.losses) < 0.35 * self.allowance or self.monitor.remaining < 25:
            return False
        noisy = search.noise_limited and search.true_noise > MOST_NOISE
        return search.loss == math.inf or (noisy and losses[-4] - losses[-1] < search.true_noise)


class _Spent(Exception):
    """The next step of an optimizer does not fit into the budget."""


@dataclass(frozen=True)
class _Closure:
    """Scores the optimizer's one parameter, which holds unit coordinates."""

    searcher: Searcher
    batch: Any
    end: int

    def __call__(self) -> None:
        raise TypeError("this closure scores only populations")

    def score(self, parameters: Any, points: Tensor) -> Tensor:
        if self.searcher.monitor.evaluations + len(points) > self.end:
            raise _Spent
        return self.searcher.score(points, self.batch)
