"""What ``fit`` returns, and what can be done with it."""

from __future__ import annotations

import math
import os
from collections.abc import Hashable, Sequence
from concurrent.futures import Executor
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from torchsysid.core.options import count
from torchsysid.data.table import Data
from torchsysid.estimation.estimate import Estimate
from torchsysid.estimation.options import chosen_seed
from torchsysid.estimation.report import table
from torchsysid.estimation.simulation import rows_asked_for
from torchsysid.estimation.uncertainty.bands import predict_ode
from torchsysid.estimation.uncertainty.bootstrap import Bootstrap
from torchsysid.estimation.uncertainty.forecast import predict_state_space
from torchsysid.estimation.uncertainty.profile import Profile, Profiles
from torchsysid.estimation.uncertainty.profiling import profiles_of
from torchsysid.estimation.uncertainty.resampling import bootstrap_of

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Result(Estimate):
    """An ``Estimate`` that can be reported, profiled, resampled, saved, used to predict, and plotted."""

    def __repr__(self) -> str:
        return table.as_text(self)

    def _repr_html_(self) -> str:
        return table.as_html(self)

    def profile(
        self,
        name: str,
        *,
        level: float = 0.95,
        executor: Executor | None = None,
        progress: bool | None = None,
    ) -> Profile:
        """The profile likelihood of one entry, such as ``"growth"`` or ``"x0[1]"``. See ``.interval``."""
        (profile,) = profiles_of(self, [self.entry(name)], level, executor, progress).values()
        return profile

    def profiles(
        self,
        names: Sequence[str] | None = None,
        *,
        level: float = 0.95,
        executor: Executor | None = None,
        progress: bool | None = None,
    ) -> Profiles:
        """Entry name -> profile, by default for all. That is faster than one at a time."""
        return profiles_of(self, self.entries(names), level, executor, progress)

    def bootstrap(
        self,
        n: int = 1000,
        *,
        seed: int | None = None,
        executor: Executor | None = None,
        progress: bool | None = None,
    ) -> Bootstrap:
        """Fit again, from the estimate, to ``n`` new records.

        Least squares without ``sd`` resamples its residuals. Otherwise the noise is drawn as it was stated.
        """
        return bootstrap_of(self, count("n", n, 2), chosen_seed(seed), executor, progress)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the result and the columns of the data that the model reads, for ``sysid.load``."""
        from torchsysid.estimation.storage.saving import save

        save(self, path)

    def predict(self, data: Any = None, *, level: float | None = 0.95) -> pd.DataFrame:
        """The states and outputs at the estimate, with a row for each row asked for.

        An output ``y`` comes with a confidence band for its mean, ``y_lower`` to ``y_upper``, and a band for
        a new measurement, ``y_prediction_lower`` to ``y_prediction_upper``. A ``StateSpace`` predicts each
        row from the measurements in the rows before it.

        Args:
            data: a ``Data`` or times, by default the fitted data. Dates count from the fitted data's first.
            level: of the bands, or ``None`` to leave them out.
        """
        rows, own = self.rows(data), self.fitted.data
        if isinstance(data, Data | None) or getattr(self.fitted.models[0], "t0", None) != "first":
            return self.predict_rows(rows, level)
        # Bare times go on from the fitted record. They are not a new one, with a first row of its own.
        longer = own.with_rows(np.append(own.times[own.order[0]], rows.times), {})
        predicted = self.predict_rows(longer, level)[1:].reset_index(drop=True)
        return rows.index_frame({name: column.to_numpy() for name, column in predicted.iloc[:, 1:].items()})

    def predict_rows(self, data: Data, level: float | None) -> pd.DataFrame:
        """``predict`` for data whose times are taken as they are."""
        run = predict_ode if self.fitted.is_ode else predict_state_space
        return run(self.fitted, data, None if level is None else self.information, level)

    def residuals(self, data: Data | None = None) -> pd.DataFrame:
        """The measurements less their predictions, by default for the fitted data."""
        data, outputs = self.rows(data), list(self.fitted.outputs)
        measured = self.fitted.measurements(data)
        if np.isnan(measured).all():
            raise ValueError(f"the data hold no measurement of {outputs}. Their columns are {data.columns}")
        errors = measured - self.predict_rows(data, None)[outputs].to_numpy()
        return data.index_frame(dict(zip(outputs, errors.T, strict=True)))

    def rmse(self, data: Data | None = None) -> dict[str, float]:
        """Each output's root mean square error, on other data or by default on the fitted data."""
        if data is None:
            return dict(self._own_rmse)
        errors = self.residuals(data)
        return {name: math.sqrt((errors[name] ** 2).mean()) for name in self.fitted.outputs}

    @cached_property
    def _own_rmse(self) -> dict[str, float]:
        return self.fitted.frozen_rmse() or self.rmse(self.fitted.data)

    def rows(self, data: Any) -> Data:
        """A ``Data`` or times on the clock of the fitted data, or for ``None`` those data themselves."""
        own = self.fitted.data
        return own if data is None else rows_asked_for(self.fitted.models[0], data).counted_from(own.origin)

    def plot(
        self,
        data: Data | None = None,
        *,
        experiments: Sequence[Hashable] | None = None,
        level: float | None = 0.95,
    ) -> Figure:
        """The fit with its bands over the data, for each output and experiment (by default the first twelve).

        For a ``StateSpace`` without ``data`` or ``experiments``: its hidden states, and how the search went.
        """
        from torchsysid.estimation.report.fit_plot import plot_fit
        from torchsysid.estimation.stochastic.plot import plot_state_space

        if not self.fitted.is_ode and data is None and experiments is None:
            fitted = self.fitted
            return plot_state_space(
                fitted.problem().model, fitted.data, fitted.theta, self.names, self.details
            )
        return plot_fit(self, self.rows(data), experiments, level)

    def plot_residuals(self, data: Data | None = None) -> Figure:
        """Each output's residuals over time, and their autocorrelation."""
        from torchsysid.estimation.report.residual_plot import plot_residuals

        return plot_residuals(self, self.rows(data))

    def plot_convergence(self) -> Figure:
        """The best loss against the evaluations."""
        from torchsysid.estimation.report.search_plots import plot_convergence

        return plot_convergence(self)

    def plot_starts(self) -> Figure:
        """The sorted final losses of the independent starts."""
        from torchsysid.estimation.report.search_plots import plot_starts

        return plot_starts(self)
