"""The hidden states given all the rows, from a filter's history.

Where the transition has a density, whole paths are drawn backwards: each starts from its own ancestor and
tries others by Metropolis steps, at a cost linear in the particles (Dau and Chopin 2022). Otherwise only
the ancestors are known, and they die out; so each row is read at the longest lag that leaves enough of them.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchsysid.filtering.eager import systematic
from torchsysid.filtering.population import Population
from torchsysid.filtering.series import Series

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


def smooth(population: Population, series: Series, experiment: int, history: Tensor, level: float) -> Tensor:
    """``[rows, 1 + 4 * entries]``: the sample size, means, deviations, and the two ends of the bands."""
    filtered, parents, states = history[:, 0].softmax(1), history[:, 1].long(), history[:, 2:].mT
    enough = math.sqrt(filtered.shape[1])
    weights = None
    if population.step.has_density:
        weights = _backward(population, series, experiment, filtered, parents, states)
    # A transition with hardly any noise refuses every other ancestor.
    if weights is None or _size(weights).quantile(0.1) < enough:
        lagged = _lagged(filtered, parents, enough)
        weights = (
            lagged if weights is None else torch.where(_size(weights)[:, None] < enough, lagged, weights)
        )
    return torch.stack([_summary(*row, level) for row in zip(weights, states, strict=True)])


def _backward(
    population: Population, series: Series, experiment: int, filtered: Tensor, parents: Tensor, states: Tensor
) -> Tensor:
    """``[rows, particles]``: the share of the paths that pass through each particle."""
    step, count = population.step, filtered.shape[1]
    weights = torch.zeros_like(filtered)
    weights[-1] = filtered[-1]
    chosen = systematic(filtered[-1], population.uniform(1))
    for t in range(len(filtered) - 1, 0, -1):
        others = torch.multinomial(filtered[t - 1], TRIES * count, True, generator=population.generator)
        options = torch.cat([parents[t, chosen], others])
        pairs = states[t - 1, options], states[t, chosen.repeat(1 + TRIES)]
        (scores,) = population(
            step.density,
            series.row(experiment, t),
            *(x.reshape(1, -1, *step.shape).to(step.dtype) for x in pairs),
        )
        options, scores = options.view(-1, count), scores.view(-1, count)
        chosen, score = options[0], scores[0]
        for option, other, chance in zip(
            options[1:], scores[1:], population.uniform(TRIES, count), strict=True
        ):
            better = chance.log() < other - score
            chosen, score = torch.where(better, option, chosen), torch.where(better, other, score)
        weights[t - 1] = torch.bincount(chosen, minlength=count).double() / count
    return weights


def _lagged(filtered: Tensor, parents: Tensor, enough: float) -> Tensor:
    """``[rows, particles]``: the weight of each particle's descendants, as late as enough have any."""
    weights, count = filtered.clone(), filtered.shape[1]
    themselves = torch.arange(count, device=parents.device)[None]
    ancestors, oldest = themselves, 0  # for each row that is still open, those of the present particles
    for t in range(1, len(filtered)):
        ancestors = torch.cat([ancestors[:, parents[t]], themselves])
        shares = filtered.new_zeros(ancestors.shape).scatter_add_(
            1, ancestors, filtered[t].expand_as(ancestors)
        )
        lags = torch.arange(len(shares) - 1, 0, -1, device=shares.device)
        needed = torch.where(lags > SHORT_LAG, enough, enough / 4)
        closed = int((_size(shares[:-1]) < needed).long().cumprod(0).sum())
        closed = max(closed, len(shares) - 1 - LONGEST_LAG)
        ancestors, oldest = ancestors[closed:], oldest + closed
        weights[oldest : t + 1] = shares[closed:]
    return weights


def _size(weights: Tensor) -> Tensor:
    return 1 / weights.square().sum(-1)


def _summary(weights: Tensor, states: Tensor, level: float) -> Tensor:
    states, weights = states[weights > 0].T, weights[weights > 0]
    mean = states @ weights
    deviation = ((states - mean[:, None]).square() @ weights).sqrt()
    values, order = states.contiguous().sort(1)
    tails = weights.new_tensor([(1 - level) / 2, (1 + level) / 2]).repeat(len(states), 1)
    ends = torch.searchsorted(weights[order].cumsum(1), tails).clamp(max=len(weights) - 1)
    return torch.cat([_size(weights)[None], mean, deviation, *values.gather(1, ends).T])
