"""The residuals over time, and their autocorrelation."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from torchsysid.data.table import Data
from torchsysid.estimation.report.figures import Figure, abscissa, label, panels, time_axis
from torchsysid.estimation.uncertainty.bands import deviations

if TYPE_CHECKING:
    from torchsysid.estimation.result import Result


MOST_LAGS = 40


def plot_residuals(result: Result, data: Data) -> Figure:
    outputs, table = result.fitted.outputs, result.residuals(data)
    residuals = (table[list(outputs)].to_numpy() / deviations(result.fitted, data))[data.order]
    x, experiment = abscissa(data)[data.order], data.experiment_numbers[data.order]
    figure, grid = panels(2 * len(outputs), 2, width=4.6)
    for name, values, left, right in zip(outputs, residuals.T, grid[::2], grid[1::2], strict=True):
        present = np.isfinite(values)
        for colour in range(min(10, len(data.experiments))):
            rows, size = present & (experiment % 10 == colour), 3.7 if len(values) < 500 else 1.7
            left.plot(x[rows], values[rows], "o", color=f"C{colour}", markersize=size, markeredgewidth=0)
        time_axis(left, data, f"residual of {name}" + " / sd" * bool(result.fitted.data.sd))
        correlations = autocorrelation(values[present], experiment[present])
        lags, limit = 1 + np.arange(len(correlations)), 1.96 / np.sqrt(max(present.sum(), 1))
        right.axhspan(-limit, limit, color="0.9", label="95% for white noise")
        right.vlines(lags, 0, correlations, linewidth=2.5)
        right.set_ylim(-1, 1)
        right.locator_params(axis="x", integer=True)
        label(right, "lag, in measurements", "autocorrelation")
        for axes in (left, right):
            axes.axhline(0, color="0.3", linewidth=0.8)
    grid[1].legend(frameon=False, loc="lower right")
    return figure


def autocorrelation(values: np.ndarray, experiment: np.ndarray) -> np.ndarray:
    """About zero, from lag 1 on, over pairs from the same experiment."""
    most = min(MOST_LAGS, np.bincount(experiment, minlength=1).max() // 2)
    products = [
        (values[k:] * values[:-k])[experiment[k:] == experiment[:-k]].sum() for k in range(1, most + 1)
    ]
    return np.array(products) / max(values @ values, 1e-300)
