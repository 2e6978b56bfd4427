"""The fit with its bands over the data."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from torchsysid.data.cells import changes
from torchsysid.data.table import Data
from torchsysid.estimation.report.figures import Figure, abscissa, panels, time_axis
from torchsysid.estimation.uncertainty.bands import BANDS
from torchsysid.models.base import names_of

if TYPE_CHECKING:
    from torchsysid.estimation.result import Result

MOST_EXPERIMENTS, MOST_PANELS, CURVE_POINTS = 12, 120, 300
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


def _envelope(
    x: np.ndarray, lower: np.ndarray, upper: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A band with fewer corners, where it has many to a pixel: each run of rows has its widest."""
    if len(x) <= MOST_CORNERS:
        return x, lower, upper
    # Runs end at even steps of both the rows and the time, so that sparse stretches keep their detail.
    place = np.arange(len(x)) / len(x) + (x - x[0]) / (x[-1] - x[0]) if x[-1] > x[0] else np.zeros(len(x))
    starts = np.flatnonzero(changes((place * MOST_CORNERS / 4).astype(int)))
    corners = np.column_stack([starts, np.append(starts[1:], len(x)) - 1]).ravel()
    return x[corners], np.fmin.reduceat(lower, starts).repeat(2), np.fmax.reduceat(upper, starts).repeat(2)


def _finer(result: Result, part: Data) -> Data:
    """One experiment with more rows between its own, for a smooth curve. Inputs pass over empty cells."""
    model = result.fitted.models[0]
    t0 = getattr(model, "t0", None)
    first, last = part.times.min(), part.times.max()
    first = t0 if isinstance(t0, int | float) and 0 < first - t0 < last - first else first
    extra = np.setdiff1d(np.linspace(first, last, CURVE_POINTS * (len(part) < CURVE_POINTS)), part.times)
    times = np.append(part.times, extra)
    table = {
        name: np.append(part.column(name), np.full(len(extra), np.nan))
        for name in (*names_of(model, "inputs"), *model.impulses)
    }
    sd_columns = [given for given in result.fitted.data.sd.values() if isinstance(given, str)]
    for name in filter(part.has, sd_columns):
        values = part.column(name)[part.order]
        known = np.isfinite(values)
        if known.any():
            table[name] = np.interp(times, part.times[part.order][known], values[known])
    return part.with_rows(times, table)
