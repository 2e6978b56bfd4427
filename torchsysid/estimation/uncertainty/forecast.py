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
from torchsysid.filtering.eager import systematic
from torchsysid.filtering.likelihood import FilterLikelihood
from torchsysid.filtering.runs import HISTORY, ROWS, Runs
from torchsysid.filtering.step import Piece, Step
from torchsysid.models.measurement import centre
from torchsysid.models.state_space import Declaration

#: Pairs of parameter vectors around the estimate whose particles are pooled for the bands.
PAIRS = 6
#: The particles of each filter. The bands keep them all, and take fewer where that would need over ``KEPT`` floats.
PARTICLES, FEWEST, KEPT = 2000, 100, 2**26
#: The most times that a filter starts again, without the measurements that no particle could explain.
RESTARTS = 50


class _Expecting(Step):
    """A filter's step that weighs one row late, so that its weighted particles are predictions.

    A particle is the flat state, its row's inputs, and what it expects of the outputs. Each row's ``y`` must be
    the measurement of the row before. Its density is also the lookahead, so that particles are resampled before
    they move, as in a bootstrap filter.
    """

    def blank(self) -> Tensor:
        size = self.shape.numel() + len(self.declared.inputs) + len(self.declared.outputs)
        return torch.zeros(size, dtype=torch.float64, device="cpu")

    def pieces(self) -> dict[str, Piece]:
        return {"start": self.start, "move": self.move, "foresee": self.foresee}

    def start(self, t: Tensor, y: Tensor, u: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        state, weight = super().start(t, y, u, x)
        return self._particle(t, y, u, state), weight

    def foresee(self, t: Tensor, y: Tensor, u: Tensor, x: Tensor) -> tuple[Tensor]:
        inputs = x[self.shape.numel() :][: len(u)]
        return self.weigh(t - 1, y, inputs, self._state(x[: self.shape.numel()], "transition"))

    def move(self, t: Tensor, y: Tensor, u: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        state, _ = super().move(t, y, u, self._state(x[: self.shape.numel()], "transition"))
        return self._particle(t, y, u, state), self.foresee(t, y, u, x)[0]

    def _particle(self, t: Tensor, y: Tensor, u: Tensor, state: Tensor) -> Tensor:
        parts = state, u, centre(self.observed(t, u, state))
        return torch.cat([part.double().reshape(-1) for part in parts])


class _Measuring(_Expecting):
    """Its particles end with a random measurement."""

    def blank(self) -> Tensor:
        return torch.nn.functional.pad(super().blank(), (0, len(self.declared.outputs)))

    def _particle(self, t: Tensor, y: Tensor, u: Tensor, state: Tensor) -> Tensor:
        return torch.cat([super()._particle(t, y, u, state), self.measure(t, y, u, state)[0]])


class _Forecaster(FilterLikelihood):
    """A bootstrap filter of one of the steps above."""

    measured = False

    def __init__(self, fitted: Fitted, data: Data, kind: type[Step]) -> None:
        self.kind, model = kind, fitted.problem().model
        engine = fitted.engine_for_variants
        free = FreeParameters(model, data.experiments)
        super().__init__(model, data, free, engine=engine, particles=PARTICLES, seed=0, resample_below=0.5)
        self.series.complete[:] = True  # or there would be no lookahead
        late = np.roll(fitted.measurements(data)[data.order], 1, axis=0)
        late[data.offsets[:-1]] = np.nan
        self.late = torch.from_numpy(late).to(free.device)

    def _declared(self) -> Declaration:
        return super()._declared()._replace(guided=False, auxiliary=True)

    def forecast(self, theta: Tensor, keep: int) -> tuple[Step, Runs]:
        """A measurement that no particle can explain is passed over."""
        series, request = self.series, self.request(theta[None], keep=keep)
        y = series.table[:, : self.late.shape[1]].copy_(self.late)
        for _ in range(RESTARTS):
            step, runs = self.run(request)
            failed_at = runs.failed_at[0].long().cpu().numpy()
            rows = (series.offsets[:-1] + failed_at)[failed_at >= 0]
            if y[rows].isnan().all():
                break
            y[rows] = math.nan
        return step, runs


def predict_state_space(
    fitted: Fitted, data: Data, information: Information | None, level: Any
) -> pd.DataFrame:
    """The mean states and outputs, and with ``information`` the bands of the outputs' means and measurements.

    Rows without measurements are forecast further ahead.
    """
    forecaster, outputs = _Forecaster(fitted, data, _Expecting), fitted.outputs
    step, runs = forecaster.forecast(fitted.theta, ROWS)
    means = forecaster.series.unsorted(runs.summary[0, :, 2:]).T.numpy(force=True)
    columns = dict(zip(step.columns, [*means[: len(step.names)], *means[-len(outputs) :]], strict=True))
    if information is not None:
        information.quantile(level)  # which checks it
        bands = _bands(fitted, data, information, level, len(means))
        for k, name in enumerate(outputs):
            columns |= {name + ending: band[:, k] for ending, band in zip(BANDS, bands, strict=True)}
    return data.index_frame(columns)


def _bands(fitted: Fitted, data: Data, information: Information, level: float, entries: int) -> np.ndarray:
    """``[4, rows, outputs]`` in the order of ``BANDS``. An expecting particle has so many ``entries``."""
    forecaster, width = _Forecaster(fitted, data, _Measuring), 2 * len(fitted.outputs)
    moves = np.nan_to_num(information.covariance.draws(PAIRS, np.random.default_rng(0)))
    moves = torch.from_numpy(np.concatenate([0 * moves[:1], moves, -moves])).to(fitted.theta.device)
    floats = len(data) * (2 + entries + (1 + len(moves)) * width)
    forecaster.particles = count = min(PARTICLES, max(FEWEST, KEPT // floats))
    pool = np.empty((len(data), width, len(moves) * count))
    for k, theta in enumerate((fitted.theta + moves).clamp(fitted.box.lower, fitted.box.upper)):
        history = forecaster.forecast(theta, HISTORY)[1].history[0]
        chosen = systematic(history[:, 0].softmax(dim=1), history.new_full((len(data), 1), 0.5))
        drawn = history[:, -width:].take_along_dim(chosen[:, None], dim=2)
        pool[..., k * count : (k + 1) * count] = drawn.cpu().numpy()
    pool.sort(axis=2)  # a filter that failed gave NaN, which goes last
    last = np.maximum(np.isfinite(pool).sum(axis=2, keepdims=True) - 1, 0)
    rank = ((1 - level) / 2 * last).astype(np.int64)
    ends = np.stack([np.take_along_axis(pool, index, axis=2)[..., 0] for index in (rank, last - rank)])
    return np.concatenate(np.split(ends, 2, axis=2))[:, np.argsort(data.order)]
