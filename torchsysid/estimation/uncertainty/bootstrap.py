"""The estimates of a bootstrap, and their intervals."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from torch import Tensor

from torchsysid.core.importing import library
from torchsysid.estimation.estimate import Estimate

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, repr=False)
class Bootstrap:
    """``draws``, ``[records, entries]``, are the estimates. ``failed`` more records could not be fitted."""

    result: Estimate
    draws: np.ndarray
    failed: int

    @property
    def samples(self) -> dict[str, Tensor]:
        """Attribute name -> ``[records, *shape]``."""
        return self.result.split(self.draws)

    @property
    def stderr(self) -> dict[str, Tensor]:
        """Their standard deviation. Infinite for an entry that the data cannot determine."""
        return self.result.split(self.to_frame()["stderr"].to_numpy())

    def interval(self, name: str, level: float = 0.95) -> tuple[float, float]:
        """The percentile interval of one entry."""
        row = self.to_frame(level).iloc[self.result.entry(name)]
        return float(row["lower"]), float(row["upper"])

    def to_frame(self, level: float = 0.95) -> pd.DataFrame:
        """Percentile intervals.

        Where a variance was estimated, they reach as far as Student's t (Hesterberg 2015). For a likelihood,
        whose noise parameters come out too small, they are corrected for bias (Efron 1981). On an edge, where
        every estimate errs to one side, they are mirrored about the estimate.
        """
        frame, information = self.result.to_frame(level), self.result.information
        estimate, draws, special = frame["estimate"].to_numpy(), self.draws, library("scipy.special")
        bias = np.zeros(len(estimate))
        if information.on_edge:
            box = self.result.fitted.box
            draws = np.clip(2 * estimate - draws, box.lower.cpu().numpy(), box.upper.cpu().numpy())
        elif information.likelihood:
            below = (0.5 + (draws < estimate).sum(axis=0)) / (1 + len(draws))
            bias = special.ndtri(below) * ~information.covariance.on_bound
        shares = special.ndtr(2 * bias[:, None] + information.quantile(level) * np.array([-1, 1]))
        ends = np.array([np.quantile(*pair, method="weibull") for pair in zip(draws.T, shares, strict=True)])
        # A fit does not move along a flat direction, so the draws say nothing about it.
        known = ~information.covariance.undetermined
        table = np.column_stack([self.draws.std(axis=0, ddof=1), ends])
        frame.loc[known, ["stderr", "lower", "upper"]] = table[known]
        return frame

    def __repr__(self) -> str:
        failed = f", and {self.failed} that failed" * bool(self.failed)
        return f"Bootstrap of {len(self.draws):,} records{failed}, with 95% intervals\n{self.to_frame()}"

    def plot(self, names: list[str] | None = None) -> Figure:
        """The estimates in pairs, by default of the first eight entries."""
        from torchsysid.estimation.posterior.plot import plot_pairs

        entries = self.result.entries(names)[: 8 if names is None else None]
        return plot_pairs([self.result.names[k] for k in entries], self.draws[None, :, entries])
