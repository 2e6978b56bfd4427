"""Predictions with confidence and prediction bands."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from torchsysid.data.cells import matches
from torchsysid.data.table import Data
from torchsysid.estimation.simulation import Simulator
from torchsysid.estimation.uncertainty.covariance import squares
from torchsysid.estimation.uncertainty.curvature import RTOL
from torchsysid.estimation.uncertainty.fitted import Fitted
from torchsysid.estimation.uncertainty.information import Information
from torchsysid.estimation.uncertainty.noise import Noise
from torchsysid.ode.kernel.layout import FAILURES

#: The endings of the columns of the confidence band and of the prediction band.
BANDS = ("_lower", "_upper", "_prediction_lower", "_prediction_upper")


def simulator_for(fitted: Fitted, data: Data, rtol: float = 1.0) -> Simulator:
    """The fitted model on other rows, at a tolerance no looser than ``rtol``."""
    problem = fitted.problem()
    settings = problem.objective().settings
    settings = settings._replace(rtol=min(rtol, settings.rtol))
    return Simulator(problem.model, data, fitted.options["engine"], settings, from_zero=True)


def solved(simulator: Simulator, theta: Tensor) -> Tensor:
    """``[rows, states + outputs]`` for one parameter vector."""
    values, status = simulator(theta[None])
    if status[0]:
        raise RuntimeError(f"the fitted model cannot be solved for these data: {FAILURES[int(status[0])]}")
    return values[0]


def predict_ode(fitted: Fitted, data: Data, information: Information | None, level: Any) -> pd.DataFrame:
    """The states and outputs, and with ``information`` the outputs' bands by the delta method."""
    simulator = simulator_for(fitted, data)
    values = solved(simulator, fitted.theta)
    columns = dict(zip(simulator.columns, values.T.cpu().numpy(), strict=True))
    if information is None:
        return data.index_frame(columns)
    outputs, quantile = fitted.outputs, information.quantile(level)
    mean = values[:, -len(outputs) :].cpu().numpy()
    reach = quantile * _standard_errors(fitted, data, information)
    if information.likelihood:
        tail = (1 - level) / 2
        shares = np.array([tail / 100, tail, 1 - tail, 1 - tail / 100])
        least, lower, upper, _ = Noise(simulator, fitted.theta, values).quantiles(shares)
        below, above = mean - np.hypot(mean - lower, reach), mean + np.hypot(upper - mean, reach)
        below = np.where((least >= 0).all(axis=0), np.maximum(below, 0), below)  # counts and concentrations
    else:
        total = np.hypot(quantile * np.sqrt(information.unit) * deviations(fitted, data), reach)
        below, above = mean - total, mean + total
    bands = mean - reach, mean + reach, below, above
    for k, name in enumerate(outputs):
        for ending, band in zip(BANDS, bands, strict=True):
            columns[name + ending] = band[:, k]
    return data.index_frame(columns)


def deviations(fitted: Fitted, data: Data) -> np.ndarray:
    """``[rows, outputs]``: the ``sd`` of the data, else of the fitted data. NaN where it is not known."""
    if not fitted.data.sd:
        return np.ones((len(data), len(fitted.outputs)))
    sd = fitted.data.sd | data.sd
    known = {key: given for key, given in sd.items() if not isinstance(given, str)}
    result = Data({"t": [0]}, sd=known).deviations(fitted.outputs).repeat(len(data), axis=0)
    for key in sd.keys() - known.keys():
        name = str(sd[key])
        result[:, matches(key, fitted.outputs)[0]] = data.column(name) if data.has(name) else np.nan
    return result


def sensitivities(simulator: Simulator, fitted: Fitted, data: Data) -> tuple[np.ndarray, np.ndarray]:
    """``[rows, outputs, D]`` slopes for the local entries, and ``[rows, D]``, their whole entries."""
    free, theta, box = simulator.objective.free, fitted.theta, fitted.box
    index = free.index[:, : free.directions]
    step = 1e-4 * torch.where(box.log, theta, torch.minimum(box.width, theta.abs() + 1e-4 * box.width))
    ends = torch.stack([theta + step, theta - step]).clamp(box.lower, box.upper)
    points = theta.repeat(2, free.directions, 1)
    for k, entries in enumerate(index.T):  # the experiments' own entries all move at once
        points[:, k, entries] = ends[:, entries]
    values, status = simulator(torch.cat([points.flatten(0, 1), theta[None]]))
    values = values[..., -len(fitted.outputs) :]
    # Next to a failure, the estimate takes that side's place.
    good = (status[:-1] == 0).view(2, -1)
    sides = torch.where(good[..., None, None], values[:-1].unflatten(0, (2, -1)), values[-1])
    entries = index[data.experiment_numbers]
    spans = torch.where(good[:, None], ends[:, entries], theta[entries])
    slopes = (sides[0] - sides[1]).permute(1, 2, 0) / (spans[0] - spans[1])[:, None]
    return slopes.cpu().numpy(), entries.cpu().numpy()


def _standard_errors(fitted: Fitted, data: Data, information: Information) -> np.ndarray:
    """Infinite for a prediction that moves along a direction that the data do not determine."""
    slopes, entries = sensitivities(simulator_for(fitted, data, RTOL), fitted, data)
    covariance = information.covariance
    variance, loose = np.empty(slopes.shape[:2]), np.empty(slopes.shape[:2], dtype=bool)
    for rows in np.split(data.order, data.offsets[1:-1]):
        root, flat = covariance.root[entries[rows[0]]], covariance.flat[entries[rows[0]]]
        variance[rows] = squares(slopes[rows] @ root)
        # Along a flat direction the slopes of a determined prediction cancel, up to the solver's error.
        size = squares(np.abs(slopes[rows]) @ np.abs(flat)).max(axis=0)
        loose[rows] = squares(slopes[rows] @ flat) > 1e-6 * size
    return np.where(loose, np.inf, np.sqrt(variance))
