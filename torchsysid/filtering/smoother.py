"""The hidden states given all the rows, from a filter's history.

Where the transition has a density, whole paths are drawn backwards: each starts from its own ancestor and
tries others by Metropolis steps, at a cost linear in the particles (Dau and Chopin 2022). Otherwise only
the ancestors are known, and they die out; so each row is read at the longest lag that leaves enough of them.
"""

from __future__ import annotations

import math
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchsysid.compiler.errors import Unsupported
from torchsysid.filtering.compiled import cpu
from torchsysid.filtering.compiled.traced import Traced
from torchsysid.filtering.eager import systematic
from torchsysid.filtering.population import Population
from torchsysid.filtering.runs import Request
from torchsysid.filtering.series import Series
from torchsysid.filtering.step import Step
from torchsysid.filtering.variants import Linking

#: Metropolis steps for each path and row.
TRIES = 4
#: Rows after which the ancestors are read in any case. It keeps the cost linear in the rows.
LONGEST_LAG = 200
#: The next few rows tell most about a state, and are worth a quarter of the usual sample size.
SHORT_LAG = 8


class Smoothed(NamedTuple):
    """The state at each row given all the rows: ``[rows, *state]``, in the order of the data's rows.

    ``ess``, ``[rows]``, is the effective number of distinct particles behind each row.
    """

    mean: Tensor
    std: Tensor
    lower: Tensor
    upper: Tensor
    ess: Tensor


def smooth(
    step: Step, series: Series, request: Request, history: Tensor, level: float, engine: str
) -> Tensor:
    """``[P, rows, 1 + 4 * entries]``: the sample size, means, deviations, and the two ends of the bands."""
    filtered = history[:, :, 0].softmax(-1)
    generator = torch.Generator(history.device).manual_seed(int(request.keys[0, 0]) // 2)
    paths = systematic(filtered, torch.empty_like(filtered[..., :1]).uniform_(generator=generator))
    weights, sizes = torch.zeros_like(filtered), torch.zeros_like(filtered[..., 0])
    if step.has_density:
        request = request._replace(keys=request.keys ^ 1)  # noise that the filter has not used
        paths = _backward(step, series, request, history, paths, engine)
        weights.scatter_add_(-1, paths, weights.new_full((), 1 / request.particles).expand_as(weights))
        last = torch.from_numpy(series.offsets[1:] - 1)
        weights[:, last] = filtered[:, last]
        sizes = _size(weights)

    # A transition with hardly any noise refuses every other ancestor, and is then no better than none.
    enough = math.sqrt(request.particles)
    thin = sizes < enough
    for rows in _often(thin, series.offsets):
        lagged = _lagged(filtered[rows], history[rows][:, 1].long(), enough)
        weights[rows] = torch.where(thin[rows][:, None], lagged, weights[rows])
        paths[rows] = systematic(weights[rows], torch.full_like(lagged[:, :1], 0.5))

    entries = [_summary(states, weights, paths, level) for states in history[:, :, 2:].unbind(2)]
    return torch.cat([_size(weights)[..., None], torch.stack(entries, -1).flatten(-2)], -1)


def _often(flags: Tensor, offsets: np.ndarray) -> list[tuple[int, slice]]:
    """The candidate and the rows of each filter in which a tenth of the ``[P, rows]`` flags are set."""
    counts = np.add.reduceat(flags.long().numpy(force=True), offsets[:-1], axis=1)
    return [(p, slice(*offsets[e : e + 2])) for p, e in np.argwhere(counts >= np.diff(offsets) / 10).tolist()]


def _backward(
    step: Step, series: Series, request: Request, history: Tensor, draws: Tensor, engine: str
) -> Tensor:
    """``[P, rows, paths]``: the particle of each path in each row. ``draws`` is the same for the filter."""
    if engine == "compiled" and history.is_cpu:
        with suppress(Unsupported):  # the filter may have compiled without the transition's density
            traced, paths = Traced.of(step.model_itself, step.free, series, Linking), draws.double()
            cpu.backward(traced, series, request, history, paths, TRIES)
            return paths.long()
    for (candidate, experiment), key in np.ndenumerate(request.keys):
        rows = candidate, slice(*series.offsets[experiment : experiment + 2])
        population = Population(step, request.local[candidate, experiment, None], int(key))
        _backward_in_torch(population, series, experiment, history[rows], draws[rows])
    return draws


def _backward_in_torch(
    population: Population, series: Series, experiment: int, history: Tensor, paths: Tensor
) -> None:
    """Turn ``paths``, ``[rows, particles]``, from the filter's draws into the smoother's."""
    step, count, states = population.step, paths.shape[1], history[:, 2:].mT
    for t in range(len(paths) - 1, 0, -1):
        others = paths[t - 1, (population.uniform(TRIES * count) * count).long()]
        options = torch.cat([history[t, 1, paths[t]].long(), others])
        pairs = states[t - 1, options], states[t, paths[t].repeat(1 + TRIES)]
        before, after = (x.reshape(1, -1, *step.shape).to(step.dtype) for x in pairs)
        (scores,) = population(step.density, series.row(experiment, t), before, after)
        options, scores = options.view(-1, count), scores.view(-1, count)
        chosen, score = options[0], scores[0]
        for option, other in zip(options[1:], scores[1:], strict=True):
            better = population.uniform(count).log() < other - score
            chosen, score = torch.where(better, option, chosen), torch.where(better, other, score)
        paths[t - 1] = chosen


def _lagged(filtered: Tensor, parents: Tensor, enough: float) -> Tensor:
    """``[rows, particles]``: the weight of each particle's descendants, as late as enough have any."""
    weights, count = filtered.clone(), filtered.shape[1]
    themselves = torch.arange(count, device=parents.device)[None]
    ancestors, oldest = themselves, 0  # for each row that is still open, those of the present particles
    for t in range(1, len(filtered)):
        ancestors = torch.cat([ancestors[:, parents[t]], themselves])
        shares = filtered.new_zeros(ancestors.shape)
        shares.scatter_add_(1, ancestors, filtered[t].expand_as(ancestors))
        lags = torch.arange(len(shares) - 1, 0, -1, device=shares.device)
        needed = torch.where(lags > SHORT_LAG, enough, enough / 4)
        closed = int((_size(shares[:-1]) < needed).long().cumprod(0).sum())
        closed = max(closed, len(shares) - 1 - LONGEST_LAG)
        ancestors, oldest = ancestors[closed:], oldest + closed
        weights[oldest : t + 1] = shares[closed:]
    return weights


def _size(weights: Tensor) -> Tensor:
    return 1 / weights.square().sum(-1)


def _summary(states: Tensor, weights: Tensor, paths: Tensor, level: float) -> Tensor:
    """``[P, rows, 4]`` for one entry. The band comes from the paths, which have equal weights."""
    states = states.nan_to_num(0.0, 0.0, 0.0)  # of particles without weight
    mean = torch.linalg.vecdot(states, weights)
    deviation = torch.linalg.vecdot((states - mean[..., None]).square_(), weights).sqrt()
    ranked = np.sort(states.gather(-1, paths).numpy(force=True))  # many times faster than torch's sort
    outside = int((1 - level) / 2 * paths.shape[-1])
    ends = torch.from_numpy(ranked[..., [outside, -1 - outside]]).to(mean.device)
    return torch.cat([mean[..., None], deviation[..., None], ends], -1)
