"""What a state-space model predicts for each row from the rows before it."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from torchsysid.core.free import FreeParameters
from torchsysid.data.table import Data
from torchsysid.estimation.uncertainty.bands import BANDS
from torchsysid.estimation.uncertainty.fitted import Fitted
from torchsysid.estimation.uncertainty.information import Information
from torchsysid.filtering.population import Population
from torchsysid.filtering.series import Series
from torchsysid.filtering.step import Step
from torchsysid.models.measurement import centre
from torchsysid.models.state_space import Declaration

#: Pairs of parameter vectors around the estimate whose particles are pooled for the bands.
PAIRS = 6
MOST_PARTICLES = 2000


def predict_state_space(
    fitted: Fitted, data: Data, information: Information | None, level: Any
) -> pd.DataFrame:
    """The mean states and outputs, and with ``information`` the bands of the outputs' means and measurements.

    Rows without measurements are forecast further ahead.
    """
    model, theta, box = fitted.problem().model, fitted.theta[None], fitted.box
    free = FreeParameters(model, data.experiments)
    series = Series(Declaration.of(model), data, free.device, measured=False)
    step, outputs = Step(model, free, series), fitted.outputs
    measured = torch.from_numpy(fitted.measurements(data)[data.order]).to(free.device)
    if information is not None:
        information.quantile(level)
        moves = np.nan_to_num(information.covariance.draws(PAIRS, np.random.default_rng(0)))
        around = theta + torch.from_numpy(np.concatenate([moves, -moves])).to(free.device)
        theta = torch.cat([theta, around.clamp(box.lower, box.upper)])

    def expect(t: Tensor, y: Tensor, u: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        return centre(step.observed(t, u, x)).double().reshape(-1), torch.zeros(())

    means, bands, particles = [], [], min(fitted.options["particles"], MOST_PARTICLES)
    for experiment in range(len(data.experiments)):
        population = Population(step, free.local(theta, torch.tensor([experiment])), experiment)
        x = theta.new_zeros((len(theta), particles, *step.shape), dtype=step.dtype)
        for t, position in enumerate(series.rows(experiment)):
            time, _, u = series.row(experiment, t)
            row = time, measured[position], u
            x, alive = population(step.move if t else step.start, row, x)
            mean, valid = population(expect, row, x)
            good = (alive + valid).isfinite()
            means.append(torch.cat([x[0].reshape(particles, -1), mean[0]], dim=1)[good[0]].mean(dim=0))
            if information is not None:
                drawn = population(step.measure, row, x)[0]
                bands.append(torch.cat([_ends(part[good], level) for part in (mean, drawn)]))
            x = _resampled(x, alive + population(step.weigh, row, x)[0], population.uniform(len(x), 1))

    names = [f"{name}_state" if name in outputs else name for name in step.names] + list(outputs)
    columns = dict(zip(names, series.unsorted(torch.stack(means)).T.numpy(force=True), strict=True))
    if bands:
        table = series.unsorted(torch.stack(bands)).numpy(force=True)
        columns |= {
            name + end: table[:, j, k] for k, name in enumerate(outputs) for j, end in enumerate(BANDS)
        }
    return data.index_frame(columns)


def _ends(values: Tensor, level: float) -> Tensor:
    if not len(values):
        return values.new_full((2, values.shape[1]), math.nan)
    rank = int((1 - level) / 2 * len(values))
    return torch.stack([values.kthvalue(k, dim=0).values for k in (rank + 1, len(values) - rank)])


def _resampled(x: Tensor, log_weights: Tensor, offset: Tensor) -> Tensor:
    """Systematically. A measurement that no particle can explain is passed over."""
    count = x.shape[1]
    running = log_weights.softmax(dim=1).nan_to_num(1 / count).cumsum(dim=1)
    parents = torch.searchsorted(running, (torch.arange(count, device=x.device) + offset) / count)
    return x[torch.arange(len(x), device=x.device)[:, None], parents.clamp(max=count - 1)]
