"""The particle filter in torch: any model on any device, and the reference for the compiled one."""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from torchsysid.filtering.population import Population
from torchsysid.filtering.runs import HISTORY, ROWS, Request, Runs
from torchsysid.filtering.series import Series
from torchsysid.filtering.step import Step

#: Particles in one call of the model, over all candidates. It bounds the memory.
AT_ONCE = {"cpu": 2**17}
AT_ONCE_ELSEWHERE = 2**22


def run(step: Step, series: Series, request: Request) -> Runs:
    """Filter the experiments one after the other, and the candidates side by side."""
    runs = Runs.blank(request, series.offsets, step.blank().numel())
    size = max(1, AT_ONCE.get(request.local.device.type, AT_ONCE_ELSEWHERE) // request.particles)
    size = 1 if request.apart else size
    for first in range(0, len(request.local), size):
        part, start = slice(first, first + size), 0
        for e, experiment in enumerate(request.experiments):
            population = Population(step, request.local[part, e], int(request.keys[first, e]))
            total, failed_at = runs.log_likelihood[part, e], runs.failed_at[part, e]
            for t, (term, *cloud) in enumerate(_filter(population, series, experiment, request)):
                alive = failed_at < 0
                total += torch.where(term.isfinite(), term, -math.inf)
                failed_at.masked_fill_(alive & ~term.isfinite(), t)
                _keep(runs, request.keep, part, start + t, failed_at < 0, term, *cloud)
                if (failed_at >= 0).all():
                    break
            start += len(series.rows(experiment))
    return runs


def _filter(
    population: Population, series: Series, experiment: int, request: Request
) -> Iterator[tuple[Tensor, Tensor, Tensor, Tensor]]:
    """For each row its log-likelihood, and the particles' normalised log weights, parents and states."""
    step, count, local = population.step, request.particles, population.local
    blank = step.blank()
    x = local.new_zeros((len(local), count, *blank.shape), dtype=blank.dtype)
    log_weights = local.new_full(x.shape[:2], -math.log(count))
    themselves = torch.arange(count, device=x.device).expand_as(log_weights)
    for t, index in enumerate(series.rows(experiment)):
        row, complete, parents = series.row(experiment, t), series.complete[index], themselves
        if t:
            ahead = torch.zeros_like(log_weights)
            if complete and step.declared.auxiliary:
                (ahead,) = population(step.foresee, row, x)
            scores = log_weights + ahead
            mass = scores.logsumexp(1, keepdim=True)
            weights = (scores - mass).exp()
            due = (weights.square().sum(1) * (request.resample_below * count) > 1)[:, None]
            if due.any():
                parents = torch.where(due, systematic(weights, population.uniform(len(x), 1)), themselves)
                x = x[torch.arange(len(x), device=x.device)[:, None], parents]
                log_weights = torch.where(due, mass - math.log(count) - ahead.gather(1, parents), log_weights)
        piece = step.start if not t else step.guide if complete and step.declared.guided else step.move
        x, gained = population(piece, row, x)
        if not series.empty[index]:
            gained = gained + population(step.weigh, row, x)[0]
        log_weights = (log_weights + gained).nan_to_num(-math.inf, math.inf, -math.inf)
        term = log_weights.logsumexp(1)
        log_weights = log_weights - term[:, None]
        yield term, log_weights, parents, x


def systematic(weights: Tensor, offset: Tensor) -> Tensor:
    """Parents ``[..., n]`` for the weights ``[..., n]``, from a uniform ``offset``, ``[..., 1]``."""
    count, sums = weights.shape[-1], weights.cumsum(-1)
    # Child k lies at the level k + offset. Its parent is the number of particles whose share ends before it.
    ends = (sums * (count / sums[..., -1:]) - offset).ceil_().nan_to_num_(0).clamp_(0, count).long()
    passed = ends.new_zeros(*ends.shape[:-1], count + 1).scatter_add_(-1, ends, torch.ones_like(ends))
    return passed[..., :count].cumsum(-1).clamp_(max=count - 1)


def _keep(runs: Runs, keep: int, part: slice, row: int, alive: Tensor, term: Tensor, *cloud: Tensor) -> None:
    if keep < ROWS:
        return
    log_weights, parents, x = cloud
    weights, x = log_weights.exp()[..., None], x.reshape(*log_weights.shape, -1)
    mean = torch.where(weights > 0, weights * x, 0.0).sum(1)
    summary = torch.cat([term[:, None], 1 / weights.square().sum(1), mean], dim=1)
    runs.summary[part, row] = torch.where(alive[:, None], summary, math.nan)
    if keep >= HISTORY:
        runs.history[part, row] = torch.cat([log_weights[..., None], parents[..., None], x], dim=2).mT
