"""One independent try at the global optimum of an ODE problem, at a loose tolerance.

Local fits start from the adaptive random search's best points and from screened draws. Others follow a
growing horizon, which finds the narrow optimum of an oscillating or chaotic record. Where the ends disagree,
more fits start from changed copies of the best. Experiments with parameters of their own then get starts
of their own.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from torchsysid.estimation.marquardt import Descent, descend
from torchsysid.estimation.starts import Starts
from torchsysid.estimation.surface import Surface
from torchsysid.optim.search import default_directions

SEARCH_RTOL, DESCENT_RTOL = 1e-3, 1e-5
#: Two ends agree if their losses differ by less than this share (for a likelihood, this much a measurement).
AGREEMENT = 1e-3
ROUGH = 2e-5  # the tolerance of a local fit here
SAMPLED_EXPERIMENTS, SAMPLED_ROWS = 16, 2000


class Effort(NamedTuple):
    """How much one attempt does. It depends on the problem's size alone, so that a seed fixes the answer."""

    starts: int
    searchers: int
    generations: int
    among: int
    iterations: int

    @classmethod
    def of(cls, surface: Surface, budget: int) -> Effort:
        objective = surface.objective
        size, n, slowness = objective.free.directions, objective.engine.system.n, objective.engine.slowness
        cost = (
            min(len(surface.jobs), SAMPLED_EXPERIMENTS)
            * (60 + min(objective.schedule.stops, 20_000))
            * n
            * (1 + size)
        )
        starts = 8 * int(np.clip(min(4 + size // 2, 8, 2e6 / cost), 1, None)) if slowness < 2 else 4
        starts = int(np.clip(budget // 100, 1, starts))
        searchers = max(1, starts // 8)
        generations = int(
            min((6, 3, 2)[slowness], 0.2 * budget // (searchers * (default_directions(size) + 5)))
        )
        return cls(
            starts,
            searchers,
            generations if size <= 30 else 0,
            int(np.clip(budget // (10 * starts), 1, 8)),
            60,
        )


def agreeing(surface: Surface, losses: np.ndarray) -> np.ndarray:
    """Which of the losses are as good as the best, for all that a rough fit can tell."""
    count, energy = (part[surface.jobs].sum() for part in surface.sizes)
    best = losses.min()
    if best == math.inf:
        return np.zeros(len(losses), dtype=bool)
    slack = (
        AGREEMENT * count
        if surface.likelihood
        else AGREEMENT * best + 10 * DESCENT_RTOL * math.sqrt(best * energy) + DESCENT_RTOL**2 * energy
    )
    return np.isfinite(losses) & (losses <= best + slack)


class Attempt:
    """Attempt ``number`` from the model's ``own`` point. Later attempts allow the solver more steps."""

    def __init__(
        self, surface: Surface, own: np.ndarray, seed: int, number: int, batch_size: int | None, budget: int
    ) -> None:
        self.surface = surface.loosened(DESCENT_RTOL, 1000 * 2**number)
        self.own, self.number, self.batch_size = own, number, batch_size
        self.rng = np.random.default_rng([seed, number])
        self.size = surface.objective.free.directions
        self.starts = Starts(surface, own[0, : self.size], self.rng)
        self.effort = Effort.of(surface, budget)
        self.separate = surface.objective.free.own.any() and len(own) > 1

    def run(self) -> Descent:
        """The ends of its local fits, with their losses on all the data."""
        sample = self._sample()
        if sample is self.surface and not self.separate:
            return self._explore(sample)
        ends = self._from_sample(sample)
        if self.separate:
            ends = self._separately(ends.best(1))
        elif len(misfits := self._misfits(ends.best(1), sample)):
            # A parameter may act in a few experiments only, which the sample lacked.
            jobs = np.union1d(misfits, sample.jobs[: SAMPLED_EXPERIMENTS // 2])
            ends = Descent.joined([ends, self._from_sample(sample.on_part(jobs=jobs))])
        return ends

    def _from_sample(self, sample: Surface) -> Descent:
        """Explore a sample, and fit its best ends to all the data."""
        leaders = self._explore(sample).best(2 if self.separate else 4)
        points = self._spread(leaders.points[:, 0, : self.size], self.surface)
        points = np.concatenate([points, self.own[None]]) if self.number == 0 else points
        return descend(self.surface, points, iterations=self.effort.iterations, tolerance=ROUGH, race=True)

    def _misfits(self, best: Descent, sample: Surface) -> np.ndarray:
        """The experiments outside the sample that the best fit suits far worse than most."""
        surface = self.surface
        if len(sample.jobs) == len(surface.jobs) or not np.isfinite(best.losses[0]):
            return surface.jobs[:0]
        each = surface.losses(best.points[0][:, None], surface.jobs[:, None]) / np.maximum(
            surface.sizes[0], 1
        )
        usual = np.quantile(each, 0.75)
        worst = np.argsort(-each, kind="stable")[: SAMPLED_EXPERIMENTS // 2]
        return np.setdiff1d(
            worst[each[worst] > (usual + 2 if surface.likelihood else 4 * usual)], sample.jobs
        )

    def _sample(self) -> Surface:
        """The part of a large data set on which to explore."""
        surface, schedule = self.surface, self.surface.objective.schedule
        jobs = surface.jobs[schedule.counts[surface.jobs] > 0]
        # Tied across experiments, their own parameters may fit none of them. So attempts take turns.
        most = 1 if self.separate and self.number % 2 else SAMPLED_EXPERIMENTS
        if len(jobs) > most:
            surface = surface.on_part(jobs=np.sort(self.rng.choice(jobs, most, replace=False)))
        if schedule.counts.max() > 2 * SAMPLED_ROWS:
            share = np.repeat(SAMPLED_ROWS / np.maximum(schedule.counts, 1), schedule.counts)
            surface = surface.on_part(
                schedule=schedule.only_rows(np.flatnonzero(self.rng.random(len(share)) < share))
            )
        return surface if surface is self.surface else replace(surface, sample=True)

    def _spread(self, entries: np.ndarray, surface: Surface) -> np.ndarray:
        """``[K, D]`` entries as points that have them in every job."""
        points = np.repeat(self.own[None, surface.jobs], len(entries), axis=0)
        points[..., : self.size] = entries[:, None]
        return points

    def _score(self, surface: Surface) -> Callable[[np.ndarray], np.ndarray]:
        rough = surface.loosened(SEARCH_RTOL, math.inf)
        rough = replace(
            rough, complete=rough.complete and self.effort.starts < 8, sample=rough.complete or rough.sample
        )
        return lambda entries: rough.losses(self._spread(entries, rough))

    def _batches(self, sample: Surface) -> Iterator[Callable[[np.ndarray], np.ndarray]]:
        while self.batch_size is not None:
            for batch in self.surface.objective.batches(self.batch_size, self.rng):
                yield self._score(Surface(self.surface.objective.on(batch), sample.monitor))
        yield from itertools.repeat(self._score(sample))

    def _descend(self, surface: Surface, entries: np.ndarray, iterations: int | None = None) -> Descent:
        points = self._spread(entries, surface)
        return descend(
            surface,
            points,
            tied=True,
            iterations=iterations or self.effort.iterations,
            tolerance=ROUGH,
            race=True,
        )

    def _explore(self, sample: Surface) -> Descent:
        effort, starts = self.effort, self.starts
        entries = starts.screened(self._score(sample), effort.starts, effort.among)
        if self.number == 0:
            entries[-1] = starts.centre
        if effort.generations:
            first = entries[: effort.searchers]
            first[:] = starts.searched(
                self._batches(sample), first, effort.generations, self.batch_size is not None
            )
        if effort.starts > 2:
            entries = np.concatenate([entries, self._grown(sample, entries)])
        ends = self._descend(sample, entries)
        for _ in range(3):
            if (
                agreeing(sample, ends.losses).mean() > 0.25
                or not np.isfinite(ends.losses).any()
                or effort.starts < 8
            ):
                break
            hops = self._descend(
                sample, starts.around(ends.best(4).points[:, 0, : self.size], effort.starts)
            ).best(1)
            if agreeing(sample, np.append(hops.losses, ends.losses.min()))[1]:
                break
            ends = Descent.joined([ends, hops])
        return ends

    def _grown(self, sample: Surface, entries: np.ndarray) -> np.ndarray:
        """Fits to ever longer beginnings of the data, with new starts at each length."""
        schedule, keep = sample.objective.schedule, min(8, self.effort.starts // 2)
        rows, count = schedule.counts[sample.jobs].max(), sample.sizes[0][sample.jobs].sum()
        share = max(min(self.size + 2, 30) / count, 2 / rows, 1 / 256) * self.rng.uniform(1, 1.5)
        entries = entries if share < 0.7 else entries[:0]
        while share < 0.9 and len(entries):
            part = sample.on_part(schedule=schedule.beginning(share))
            ends = self._descend(part, entries, 8).best(keep)
            entries = ends.points[:, 0, : self.size]
            # Double the horizon, unless the best fit's forecast goes astray before that.
            known = part.sizes[0][part.jobs].sum()
            for ratio in (2, 1.5, 1.2):
                longer = sample.on_part(schedule=schedule.beginning(min(1.0, share * ratio)))
                if share * (ratio - 1) * rows < 8 or ratio == 1.2:
                    break
                extra, added = (
                    float(longer.losses(ends.points[:1])[0]) - float(ends.losses[0]),
                    known * (ratio - 1),
                )
                if extra / added < (
                    ends.losses[0] / known + 3 if sample.likelihood else 6 * ends.losses[0] / known
                ):
                    break
            share *= ratio
            if share < 0.3 and ratio == 2:
                entries = np.concatenate(
                    [entries, self.starts.screened(self._score(longer), keep, self.effort.among)]
                )
        return entries

    def _separately(self, best: Descent) -> Descent:
        """Give each experiment new starts for its own entries, and fit all together again while that helps."""
        surface, own = self.surface, self.surface.objective.free.own
        jobs, tries = surface.jobs, min(8, self.effort.starts)
        for _ in range(4):
            if not np.isfinite(best.losses[0]):
                break
            point = best.points[0]
            points = np.repeat(point[:, None], tries, axis=1)
            others = point[self.rng.integers(len(jobs), size=(len(jobs), tries)), : self.size]
            drawn = self.starts.draw(len(jobs) * tries)[self.rng.permutation(len(jobs) * tries)].reshape(
                others.shape
            )
            new = np.where((np.arange(tries) < tries // 3)[:, None], others, drawn)
            points[:, 1:, : self.size] = np.where(own, new, points[..., : self.size])[:, 1:]
            points, lanes = points.reshape(-1, 1, points.shape[2]), np.repeat(jobs, tries)[:, None]
            late = np.arange(len(points)) % tries >= tries - 2  # these follow a growing horizon
            for share in (0.125, 0.25, 0.5):
                if share * surface.objective.schedule.counts.max() > own.sum() + 1 and tries > 2:
                    part = surface.on_part(schedule=surface.objective.schedule.beginning(share))
                    points[late] = descend(
                        part, points[late], jobs=lanes[late], held=~own, iterations=8, tolerance=ROUGH
                    ).points
            ends = descend(surface, points, jobs=lanes, held=~own, iterations=30, tolerance=ROUGH)
            winners = ends.losses.reshape(len(jobs), tries).argmin(axis=1) + tries * np.arange(len(jobs))
            before, best = (
                best,
                descend(
                    surface,
                    ends.points[winners].swapaxes(0, 1),
                    iterations=self.effort.iterations,
                    tolerance=ROUGH,
                ),
            )
            if agreeing(surface, np.append(before.losses, best.losses))[0]:
                break
        return best
