"""The experiments among which a design chooses."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd

from torchsysid.core.options import count
from torchsysid.core.parameter import parse_bounds
from torchsysid.data.cells import unused_name
from torchsysid.data.table import Data
from torchsysid.estimation.result import Result
from torchsysid.estimation.uncertainty.bands import deviations


class _Choice(NamedTuple):
    """A column that is chosen: for each row its coordinate of the unit box, or -1, and its limits."""

    coordinate: np.ndarray
    lower: float
    upper: float


class Plans:
    """Turns points of the unit box into experiments: first the inputs' levels, and then the times."""

    def __init__(
        self,
        result: Result,
        template: Data,
        limits: Mapping[str, tuple[float, float]],
        pieces: int,
        samples: int | None,
    ) -> None:
        if len(template.experiments) > 1:
            raise ValueError(
                f"the template must be one experiment, such as data[{template.experiments[0]!r}]"
            )
        self.result, self.template, fitted = result, template, result.fitted
        self.declared = declared = fitted.surface()[0].objective.engine.system.declared
        self.times = template.times[template.order]
        self.columns = {
            name: template.column(name)[template.order] for name in (*declared.inputs, *declared.impulses)
        }
        measured = np.isfinite(fitted.measurements(template))[template.order]
        self.measured = measured if measured.any() else ~measured
        self.samples = 0 if samples is None else count("samples", samples)
        self.chosen: dict[str, _Choice] = {}
        self.size = 0
        for name, pair in limits.items():
            lower, upper = map(float, parse_bounds(pair))
            if math.isinf(upper - lower):
                raise ValueError(f"the limits of {name!r} must both be finite, not {pair!r}")
            piece = self._pieces(name, pieces)
            self.chosen[name] = _Choice(np.where(piece < 0, -1, self.size + piece), lower, upper)
            self.size += piece.max() + 1
        self.size += self.samples
        # Information does not depend on what is measured, but a likelihood needs a value that is possible.
        least = np.fmin.reduce(fitted.measurements(fitted.data), axis=0)
        self.stand_ins = np.nan_to_num(least, nan=1.0)
        typical = np.nanmedian(deviations(fitted, fitted.data), axis=0)
        self.sd = dict(zip(fitted.outputs, typical.tolist(), strict=True)) if fitted.data.sd else None

    def _pieces(self, name: str, most: int) -> np.ndarray:
        """For each row, the number of the level or the dose that it gets, or -1."""
        if name not in self.columns:
            raise ValueError(f"{name!r} is not one of the model's inputs and impulses, {list(self.columns)}")
        if name in self.declared.impulses:
            dosed = np.nan_to_num(self.columns[name]) != 0
            if not dosed.any():
                raise ValueError(
                    f"the template has no dose in {name!r}. Give one at each time that may have one"
                )
            return np.where(dosed, dosed.cumsum() - 1, -1)
        rank = np.unique(self.times, return_inverse=True)[1]
        intervals = max(rank[-1], 1)
        levels = min(most, intervals)
        return np.minimum(rank * levels // intervals, levels - 1)

    def _table(self, unit: np.ndarray | None) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """The times and the other columns, each ``[plans, rows]``. Without ``unit``, the template's."""
        plans = 1 if unit is None else len(unit)
        times, measured = np.tile(self.times, (plans, 1)), self.measured
        columns = {name: np.tile(values, (plans, 1)) for name, values in self.columns.items()}
        if unit is not None:
            for name, (coordinate, lower, upper) in self.chosen.items():
                columns[name] = np.where(coordinate < 0, 0.0, lower + (upper - lower) * unit[:, coordinate])
        if unit is not None and self.samples:
            times = np.hstack([times, self.times[0] + np.ptp(self.times) * unit[:, -self.samples :]])
            blank = np.full((plans, self.samples), np.nan)
            columns = {name: np.hstack([values, blank]) for name, values in columns.items()}
            measured = np.vstack([np.zeros_like(measured), np.tile(measured.any(axis=0), (self.samples, 1))])
        cells = np.where(measured, self.stand_ins, np.nan).T
        return times, columns | {
            name: np.tile(y, (plans, 1)) for name, y in zip(self.declared.outputs, cells, strict=True)
        }

    def data(self, unit: np.ndarray | None) -> Data:
        """An experiment for each point."""
        times, columns = self._table(unit)
        clock = unused_name(columns)
        table = {name: values.ravel() for name, values in columns.items()}
        table |= {clock: times.ravel(), f"{clock}run": np.repeat(np.arange(len(times)), times.shape[1])}
        return Data(table, time=clock, experiment=f"{clock}run", sd=self.sd)

    def finished(self, unit: np.ndarray) -> tuple[Data, np.ndarray]:
        """One plan in order of time, with the predicted outputs, and its sampling times."""
        (times,), columns = self._table(unit[None])
        order, outputs = np.argsort(times, kind="stable"), list(self.declared.outputs)
        frame = pd.DataFrame({name: values[0] for name, values in columns.items()})
        predicted = self.result.predict_rows(self.template.with_rows(times, dict(frame)), None)
        frame[outputs] = predicted[outputs].where(frame[outputs].notna())
        sampled = np.sort(times[frame[outputs].notna().any(axis=1)])
        name, origin = self.template.time_name or "t", self.template.origin
        frame.insert(0, name, times if origin is None else origin + pd.to_timedelta(times, unit="D"))
        if self.template.experiments != [0]:
            frame.insert(0, "experiment", self.template.experiments * len(frame))
        if not self.columns and self.declared.t0 != "first":
            order = order[frame[outputs].notna().any(axis=1).to_numpy()[order]]
        return Data(frame.iloc[order], time=name, sd=self.sd), sampled
