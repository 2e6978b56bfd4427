"""The fit over the data, its residuals, and how the search went."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from torchsysid.data.cells import changes
from torchsysid.data.table import Data
from torchsysid.estimation.report.figures import Figure, abscissa, label, panels, time_axis
from torchsysid.estimation.uncertainty.bands import BANDS, deviations
from torchsysid.models.base import names_of

if TYPE_CHECKING:
    from torchsysid.estimation.result import Result

MOST_EXPERIMENTS, MOST_PANELS, CURVE_POINTS, MOST_LAGS = 12, 120, 300, 40
MOST_CORNERS = 20_000


def plot_fit(
    result: Result, data: Data, experiments: Sequence[Hashable] | None, level: float | None
) -> Figure:
    outputs = result.fitted.outputs
    most = min(MOST_EXPERIMENTS, max(1, MOST_PANELS // len(outputs)))
    shown = data.experiments[:most] if experiments is None else list(experiments)
    count = len(shown) * len(outputs)
    if len(shown) == 1:
        columns = 1 + (count > 3) + (count > 6)
    else:
        columns = len(outputs) if 1 < len(outputs) < 5 else min(count, 3)
    figure, grid = panels(count, columns, width=7.5 if columns == 1 else 4.2)
    for number, experiment in enumerate(shown):
        part = data[experiment]
        rows = _finer(result, part) if result.fitted.is_ode else part
        curve, measured = result.predict_rows(rows, level).iloc[rows.order], result.fitted.measurements(part)
        for k, name in enumerate(outputs):
            axes, few = grid[number * len(outputs) + k], len(part) < 200
            dots: dict[str, Any] = {"color": "0.15", "markersize": 4 if few else 1.5, "zorder": 3}
            axes.plot(abscissa(part), measured[:, k], "o", label="data", **dots)
            _draw_curve(axes, abscissa(rows)[rows.order], curve, name, level, zorder=2 if few else 4)
            time_axis(axes, data, name, f"experiment {experiment}" * (len(data.experiments) > 1))
    figure.legend(*grid[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    if experiments is None and len(shown) < len(data.experiments):
        figure.suptitle(
            f"The first {len(shown)} of {len(data.experiments)} experiments. Choose with experiments="
        )
    return figure


def _draw_curve(
    axes: Axes, x: np.ndarray, curve: pd.DataFrame, name: str, level: float | None, zorder: int
) -> None:
    axes.plot(x, curve[name], color="C0", label="fit", zorder=zorder)
    if level is not None:
        ends = [curve[name + ending].to_numpy() for ending in BANDS]
        for (lower, upper), alpha, kind in ((ends[:2], 0.35, "confidence"), (ends[2:], 0.13, "prediction")):
            text = f"{100 * level:g}% {kind}"
            axes.fill_between(*_envelope(x, lower, upper), alpha=alpha, label=text, color="C0", linewidth=0)


def _envelope(x: np.ndarray, lower: np.ndarray, upper: np.ndarray) -> tuple[np.ndarray, ...]:
    """A band with fewer corners, where it has many to a pixel: each run of rows has its widest."""
    if len(x) <= MOST_CORNERS:
        return x, lower, upper
    # Runs end at even steps of both the rows and the time, so that sparse stretches keep their detail.
    place = np.arange(len(x)) / len(x) + (x - x[0]) / (x[-1] - x[0]) if x[-1] > x[0] else np.zeros(len(x))
    starts = np.flatnonzero(changes((place * MOST_CORNERS / 4).astype(int)))
    corners = np.column_stack([starts, np.append(starts[1:], len(x)) - 1]).ravel()
    return x[corners], np.fmin.reduceat(lower, starts).repeat(2), np.fmax.reduceat(upper, starts).repeat(2)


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


def plot_convergence(result: Result) -> Figure:
    figure, (axes,) = panels(1, 1, 6, 3.5)
    evaluations, losses = np.array([*result.history, (result.evaluations, result.loss)]).T
    axes.step(evaluations, losses, where="post", marker=".")
    name = "loss of the best point so far" if result.fitted.is_ode else "loss, as the search estimated it"
    _loss_axis(axes, losses, "evaluations", name)
    return figure


def plot_starts(result: Result) -> Figure:
    figure, (axes,) = panels(1, 1, 6, 3.5)
    losses = np.array(result.final_losses or [result.loss])
    ranks, agreed, failed = 1 + np.arange(len(losses)), max(result.agreed, 1), int(np.isinf(losses).sum())
    axes.plot(ranks[:agreed], losses[:agreed], "o", markersize=4, label=f"{agreed} reached the best")
    axes.plot(ranks[agreed:], losses[agreed:], "o", markersize=4, color="0.6")
    axes.legend(frameon=False)
    axes.locator_params(axis="x", integer=True)
    _loss_axis(axes, losses, "starts, sorted" + f" ({failed} failed)" * bool(failed), "final loss")
    return figure


def _loss_axis(axes: Axes, losses: np.ndarray, x: str, y: str) -> None:
    finite = losses[np.isfinite(losses)]
    if len(finite) and np.ptp(finite) > 10 * np.abs(finite.min()):
        axes.set_yscale("log" if finite.min() > 0 else "symlog")
    label(axes, x, y)


def _finer(result: Result, part: Data) -> Data:
    """One experiment with more rows between its own, for a smooth curve. Inputs pass over empty cells."""
    model = result.fitted.models[0]
    t0 = getattr(model, "t0", None)
    first, last = part.times.min(), part.times.max()
    first = t0 if isinstance(t0, int | float) and 0 < first - t0 < last - first else first
    extra = np.setdiff1d(np.linspace(first, last, CURVE_POINTS * (len(part) < CURVE_POINTS)), part.times)
    table = {
        name: np.append(part.column(name), np.full(len(extra), np.nan))
        for name in (*names_of(model, "inputs"), *model.impulses)
    }
    for name in filter(
        part.has, (given for given in result.fitted.data.sd.values() if isinstance(given, str))
    ):
        values = part.column(name)[part.order]
        known = np.isfinite(values)
        if known.any():
            table[name] = np.interp(
                np.append(part.times, extra), part.times[part.order][known], values[known]
            )
    return part.with_rows(np.append(part.times, extra), table)
