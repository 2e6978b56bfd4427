"""A profile likelihood and its interval."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from torch import Tensor

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, repr=False)
class Profile:
    """The best loss at each value of one entry, with all the others fitted again.

    Attributes:
        values, losses: the points, by value.
        statistic: their rise above the fit, in units of chi-squared. The interval ends at ``threshold``.
        interval: its ends. One that the data leave open is infinite, even where the entry has a bound.
        better: the parameters of a better optimum than the fit's, if the profile found one.
        message: why an end is open, and whether there is a better optimum.
    """

    name: str
    estimate: float
    values: np.ndarray
    losses: np.ndarray
    statistic: np.ndarray
    level: float
    threshold: float
    interval: tuple[float, float]
    better: dict[str, Tensor] | None
    message: str
    log_scale: bool

    @property
    def open(self) -> tuple[bool, bool]:
        """Whether the lower and the upper end are open."""
        return math.isinf(self.interval[0]), math.isinf(self.interval[1])

    def __repr__(self) -> str:
        lower, upper = ("open" if math.isinf(end) else f"{end:.5g}" for end in self.interval)
        heading = (
            f"{self.name} = {self.estimate:.6g}, {100 * self.level:g}% profile interval {lower} to {upper}"
        )
        return f"{heading}. {self.message}".strip()

    def to_frame(self) -> pd.DataFrame:
        return pd.DataFrame({"value": self.values, "loss": self.losses, "statistic": self.statistic})

    def plot(self) -> Figure:
        return Profiles({self.name: self}).plot()


class Profiles(dict[str, Profile]):
    """Profiles by the name of their entry."""

    def __repr__(self) -> str:
        return "\n".join(map(repr, self.values()))

    def to_frame(self) -> pd.DataFrame:
        rows = [(p.estimate, *p.interval, p.message) for p in self.values()]
        return pd.DataFrame(rows, pd.Index(self, name="parameter"), ["estimate", "lower", "upper", "note"])

    def plot(self) -> Figure:
        from torchsysid.estimation.report.profile_plot import plot_profiles

        return plot_profiles(list(self.values()))
