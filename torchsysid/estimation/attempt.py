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

import numpy as np

from torchsysid.estimation.effort import (
    DESCENT_RTOL,
    ROUGH,
    SAMPLED_EXPERIMENTS,
    SAMPLED_ROWS,
    SEARCH_RTOL,
    Effort,
    agreeing,
)
from torchsysid.estimation.marquardt import Descent, descend
from torchsysid.estimation.separate import fit_separately
from torchsysid.estimation.starts import Starts
from torchsysid.estimation.surface import Surface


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
            ends = fit_separately(self.surface, ends.best(1), self.starts, self.effort)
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
        keep = min(8, self.effort.starts // 2)
        rows, count = sample.objective.schedule.counts[sample.jobs].max(), sample.sizes[0][sample.jobs].sum()
        share = max(min(self.size + 2, 30) / count, 2 / rows, 1 / 256) * self.rng.uniform(1, 1.5)
        entries = entries if share < 0.7 else entries[:0]
        while share < 0.9 and len(entries):
            ends = self._descend(sample.beginning(share), entries, 8).best(keep)
            entries, ratio = ends.points[:, 0, : self.size], _growth(sample, share, ends)
            share *= ratio
            if share < 0.3 and ratio == 2:
                fresh = self.starts.screened(self._score(sample.beginning(share)), keep, self.effort.among)
                entries = np.concatenate([entries, fresh])
        return entries


def _growth(sample: Surface, share: float, ends: Descent) -> float:
    """By how much to lengthen the horizon: twice, unless the best fit's forecast goes astray before that."""
    rows = sample.objective.schedule.counts[sample.jobs].max()
    known, loss = sample.beginning(share).sizes[0][sample.jobs].sum(), float(ends.losses[0])
    tolerated = loss / known + 3 if sample.likelihood else 6 * loss / known
    for ratio in (2, 1.5):
        if share * (ratio - 1) * rows < 8:
            return ratio
        longer = float(sample.beginning(min(1.0, share * ratio)).losses(ends.points[:1])[0])
        if (longer - loss) / (known * (ratio - 1)) < tolerated:
            return ratio
    return 1.2
