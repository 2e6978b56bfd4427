"""The plot of profile likelihoods."""

from __future__ import annotations

import numpy as np

from torchsysid.estimation.report.figures import Figure, label, panels
from torchsysid.estimation.uncertainty.profile import Profile


def plot_profiles(profiles: list[Profile]) -> Figure:
    figure, grid = panels(len(profiles), min(len(profiles), 3), 3.6, 2.7)
    for profile, axes in zip(profiles, grid, strict=True):
        top = 2 * profile.threshold
        inside = np.flatnonzero(profile.statistic < top)
        shown = slice(max(inside[0] - 1, 0), inside[-1] + 2)  # as far as the first point off the plot
        values, statistic = profile.values[shown], profile.statistic[shown]
        axes.plot(values, statistic, "o-", markersize=3)
        axes.plot(profile.estimate, 0, "o", color="C1")
        axes.axhline(profile.threshold, color="0.4", linestyle="--", linewidth=1)
        axes.axvspan(*np.clip(profile.interval, values[0], values[-1]), color="C0", alpha=0.1, linewidth=0)
        axes.set_ylim(min(statistic.min(), 0) - 0.04 * top, top)
        if profile.log_scale and values[-1] > 30 * values[0]:
            axes.set_xscale("log")
        else:
            axes.locator_params(axis="x", nbins=4)
        lower, upper = ("open" if np.isinf(end) else f"{end:.4g}" for end in profile.interval)
        title = (
            "a better optimum exists" if profile.better else f"{100 * profile.level:g}%: {lower} to {upper}"
        )
        label(axes, profile.name, "rise in chi-squared", title)
    return figure
