"""``fit`` for a ``StateSpace``, and the methods ``"gpo"`` and ``"spsa"`` for any model."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchsysid.estimation.monitor import INTERRUPTED, Finding, Monitor, Stop
from torchsysid.estimation.problem import Problem
from torchsysid.estimation.stochastic.check import Curvature, curvature_at
from torchsysid.estimation.stochastic.noiseless import fit_without_noise
from torchsysid.estimation.stochastic.repeats import MOST_NOISE, RUNS, Repeats, quieten
from torchsysid.estimation.stochastic.search import Searcher
from torchsysid.estimation.stochastic.trail import trail_of
from torchsysid.optim.gaussian_process.region import Region
from torchsysid.optim.gaussian_process.search import Search

#: In units of the log-likelihood: a gain worth more search, one that denies convergence, and the largest
#: difference between two searches that agree.
WORTHWHILE, UNCONVERGED, AGREEMENT = 0.1, 0.5, 1.0
MOST_SEARCHES, MOST_EXTENSIONS, MOST_STAGES = 3, 4, 10
#: The reach of a local search, as a share of the box.
NEARBY = 0.1


class _End(NamedTuple):
    """A search, fresh runs at its estimate, and the particles with which it searched."""

    search: Search
    repeats: Repeats
    particles: int


def fit_noisily(
    problem: Problem, method: str, monitor: Monitor, seed: int, batch_size: int | None
) -> Finding:
    """Search without gradients. ``details`` holds what the report and the plots need."""
    searcher = Searcher(problem, monitor, seed)
    if batch_size is not None and method not in ("spsa", "random_search"):
        raise ValueError("GPO needs the whole data at each point. Drop batch_size, or use method='spsa'")
    try:
        if not searcher.filtered:
            finding = fit_without_noise(searcher, method, batch_size)
        elif method in ("spsa", "random_search"):
            finding = _by_optimizer(searcher, method, batch_size)
        else:
            finding = _by_gpo(searcher, local=method == "local")
    except (Stop, KeyboardInterrupt) as stop:
        theta = problem.free.values() if monitor.best is None else monitor.best
        finding = Finding(theta, False, str(stop) or INTERRUPTED)
    details = {**(finding.details or {}), **trail_of(searcher)}
    return finding._replace(theta=finding.theta.to(problem.free.device), details=details)


def _by_gpo(searcher: Searcher, local: bool) -> Finding:
    """The best of independent searches goes on while fresh runs show a slope."""
    ends = _independent_searches(searcher, local)
    agreed, monitor = _agreeing(ends), searcher.monitor
    for extension in range(MOST_EXTENSIONS + 1):
        search = searcher.latest = ends[0].search
        estimate, repeats, curvature = _examined(searcher, search, ends[0].repeats)
        zoomed = search.level < 5 or search.noise_limited
        settled = zoomed and curvature.gain < WORTHWHILE * max(1, repeats.noise / 0.5)
        if settled or repeats.loss == math.inf or extension == MOST_EXTENSIONS or not monitor.remaining:
            break
        search = search if ends[0].particles == searcher.problem.filter.particles else search.afresh()
        ends[0] = _finish(searcher, search, searcher.allowance // 2)
    finding = _judged(searcher, estimate, repeats, curvature, zoomed)
    if finding.converged and agreed < min(len(ends), 2):
        finding = finding._replace(message=f"{finding.message}, but no other search found this maximum")
    return finding._replace(ends=tuple(sorted(end.repeats.loss for end in ends)), agreed=agreed)


def _independent_searches(searcher: Searcher, local: bool) -> list[_End]:
    """Until two agree, and one more if a survey of the box finds a better place. The best comes first."""
    monitor, allowance, ends = searcher.monitor, searcher.allowance, list[_End]()

    def add(search: Search) -> None:
        ends.append(_finish(searcher, search, allowance))
        ends.sort(key=lambda end: end.repeats.loss)
        searcher.quiet = False
        searcher.report(ends[0].search.estimate, ends[0].repeats.loss)
        searcher.quiet = True

    def may_go_on(searches: int) -> bool:
        return not local and monitor.remaining >= searches * allowance and ends[0].repeats.loss < math.inf

    add(searcher.new_search(NEARBY if local else 1.0))
    while may_go_on(1) and _agreeing(ends) < 2 and len(ends) < MOST_SEARCHES:
        add(searcher.new_search())
    if may_go_on(2):  # searches agree on a wide optimum as readily as on the best one
        point, loss = searcher.best_surveyed()
        if loss < ends[0].repeats.loss - AGREEMENT - ends[0].repeats.noise:
            add(searcher.new_search(NEARBY, point))
    searcher.quiet = False
    return ends


def _finish(searcher: Searcher, search: Search, count: int) -> _End:
    search = searcher.climb(search, count)
    particles = searcher.problem.filter.particles
    return _End(search, _repeats(searcher, search.estimate), particles)


def _examined(searcher: Searcher, search: Search, repeats: Repeats) -> tuple[Tensor, Repeats, Curvature]:
    """The estimate, after a move to the minimum that the measurement of the curvature has located."""
    deviations = Region(search.centre, search.shape / (2 * min(search.level, 1e4)))
    curvature = _curvature(searcher, search.estimate, repeats, deviations)
    # Under a budget, runs that do not count against it must not improve the estimate.
    if curvature.minimum is not None and searcher.monitor.max_evaluations is None:
        there = _repeats(searcher, curvature.minimum)
        if there.loss < repeats.loss + 3 * math.hypot(there.error, repeats.error):
            return curvature.minimum, there, replace(curvature, gain=curvature.doubt)
    return search.estimate, repeats, curvature


def _agreeing(ends: list[_End]) -> int:
    best = ends[0].repeats
    return sum(end.repeats.loss < best.loss + AGREEMENT + 2 * best.error for end in ends)


def _by_optimizer(searcher: Searcher, method: str, batch_size: int | None) -> Finding:
    """Stages, until fresh runs show no slope. A stage that ends in too much noise adds particles."""
    monitor, stage, estimate = searcher.monitor, 3 * searcher.allowance, searcher.start
    steps = searcher.steps(method, batch_size, monitor.max_evaluations or MOST_STAGES * stage)
    while True:
        end, spent = monitor.evaluations + stage, True
        for estimate, loss in steps:
            searcher.report(estimate, loss)
            if monitor.evaluations >= end:
                spent = False
                break
        repeats = _repeats(searcher, estimate)
        guess = Region(estimate, torch.diag(torch.full_like(estimate, 0.03**2)))
        curvature = _curvature(searcher, estimate, repeats, guess)
        if spent or curvature.gain < 2 * WORTHWHILE or repeats.loss == math.inf:
            return _judged(searcher, estimate, repeats, curvature, zoomed=True)


def _repeats(searcher: Searcher, estimate: Tensor) -> Repeats:
    return quieten(searcher.problem, lambda: searcher.check(estimate.expand(RUNS, -1)))


def _curvature(searcher: Searcher, estimate: Tensor, repeats: Repeats, deviations: Region) -> Curvature:
    limits, sparing = (searcher.lower, searcher.upper), searcher.monitor.max_evaluations is not None
    return curvature_at(searcher.check, estimate, repeats, limits, deviations, searcher.generator, sparing)


def _judged(
    searcher: Searcher, estimate: Tensor, repeats: Repeats, curvature: Curvature, zoomed: bool
) -> Finding:
    """The fit has converged if fresh runs find no slope, not because a budget has ended."""
    theta, particles = searcher.box.from_unit(estimate), int(searcher.problem.filter.particles)
    if repeats.loss == math.inf:
        return Finding(theta, False, "every candidate failed")
    searcher.report(estimate, repeats.loss)
    converged, spent = False, f"after {searcher.monitor.evaluations} evaluations"
    if repeats.noise > 2 * MOST_NOISE:
        message = (
            f"the filter's log-likelihood scatters by {repeats.noise:.2g} even with {particles:,} "
            "particles. Widen the measurement noise, or give the model a proposal"
        )
    elif curvature.gain == math.inf:
        message = "the likelihood's slope could not be measured around the estimate"
    elif curvature.gain > UNCONVERGED:
        message = f"the log-likelihood could still rise by {curvature.gain:.2g} or more {spent}"
    elif not zoomed:
        message = f"the search had not closed in on a maximum {spent}"
    else:
        converged = True
        message = f"fresh filter runs put the log-likelihood about {curvature.gain:.2f} below its maximum"
    details: dict[str, Any] = {
        "loss": repeats.loss,
        "loss_error": repeats.error,
        "noise": repeats.noise,
        "particles": particles,
    }
    # On a slope, the curvature says nothing about errors, and its absence nothing about identifiability.
    if converged or (curvature.gain < 4 * UNCONVERGED and not curvature.undetermined.any()):
        measured_at = theta if curvature.minimum is None else searcher.box.from_unit(curvature.minimum)
        slope = searcher.box.slope(measured_at)
        details["covariance"] = curvature.covariance * slope * slope[:, None]
        details.update(on_bound=curvature.on_bound, undetermined=curvature.undetermined)
    return Finding(theta, converged, message, (repeats.loss,), 1, details)
