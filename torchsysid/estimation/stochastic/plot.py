"""The figure of a state-space fit: the hidden states, the surrogate and the estimates by iteration."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import SubFigure
from torch import Tensor

from torchsysid.data import Data
from torchsysid.estimation.report.figures import Figure, abscissa, label, time_axis
from torchsysid.filtering.filtered import particle_filter

_MOST_STATES, _MOST_EXPERIMENTS, _MOST_ENTRIES = 4, 4, 10


def plot_state_space(
    model: Any, data: Data, theta: Tensor, names: Sequence[str], details: Mapping[str, Any]
) -> Figure:
    """``details`` are those of ``fit_noisily``. Shows the first few states, experiments and entries."""
    particles = min(details.get("particles", 1000), max(1000, 20_000_000 // len(data)))  # bounds the memory
    filtered = particle_filter(model, data, particles=particles, seed=0, theta=theta)
    states, names = filtered.states[:_MOST_STATES], names[:_MOST_ENTRIES]
    heights = [0.7 + 1.6 * len(states)] + [2.5] * (("surrogate" in details) + ("estimates" in details))
    figure = Figure(figsize=(max(9, 2.3 * len(names)), sum(heights)), layout="constrained")
    panels = iter(figure.subfigures(len(heights), 1, height_ratios=heights, squeeze=False)[:, 0])
    _hidden_states(next(panels), data, states, filtered.smooth())
    if "surrogate" in details:
        _surrogate(next(panels), names, theta.cpu().numpy(), details)
    if "estimates" in details:
        _estimates(next(panels), names, details)
    return figure


def _hidden_states(panel: SubFigure, data: Data, states: Sequence[str], smoothed: Any) -> None:
    panel.suptitle("Hidden state given all the data, with its 95% band")
    labels = data.experiments[:_MOST_EXPERIMENTS]
    times = abscissa(data)
    grid = panel.subplots(len(states), len(labels), sharex="col", squeeze=False)
    parts = smoothed.mean, smoothed.lower, smoothed.upper
    mean, lower, upper = (part.reshape(len(data), -1).cpu().numpy() for part in parts)
    for (state, experiment), axes in np.ndenumerate(grid):
        rows = data.order[data.offsets[experiment] : data.offsets[experiment + 1]]
        axes.fill_between(times[rows], lower[rows, state], upper[rows, state], alpha=0.25, linewidth=0)
        axes.plot(times[rows], mean[rows, state], linewidth=1)
        title = str(labels[experiment]) * (state == 0 and len(data.experiments) > 1)
        time_axis(axes, data, states[state] * (experiment == 0), title)
        if state < len(states) - 1:
            axes.set_xlabel("")


def _surrogate(panel: SubFigure, names: Sequence[str], theta: np.ndarray, details: Mapping[str, Any]) -> None:
    panel.suptitle("Surrogate along the ridge of each parameter, with its 95% band and the filter runs")
    values, mean, low, high = details["surrogate"].numpy()
    points, losses = details["points"].numpy(), details["losses"].numpy()
    row = panel.subplots(1, len(names), sharey=True, squeeze=False)[0]
    for k, axes in enumerate(row):
        near = (points[:, k] >= values[k].min()) & (points[:, k] <= values[k].max()) & np.isfinite(losses)
        axes.plot(points[near, k], -losses[near], ".", color="0.5", markersize=3)
        axes.fill_between(values[k], -high[k], -low[k], alpha=0.25, linewidth=0)
        axes.plot(values[k], -mean[k])
        axes.axvline(theta[k], color="C1", linewidth=1)
        label(axes, names[k], "log-likelihood" * (k == 0))
        axes.locator_params(axis="x", nbins=4)
    depth = max(np.median(mean.max(1)) - mean.min(), 1.0)
    row[0].set(ylim=(-mean.min() - 2 * depth, -min(mean.min(), losses.min()) + 0.2 * depth))


def _estimates(panel: SubFigure, names: Sequence[str], details: Mapping[str, Any]) -> None:
    panel.suptitle("Estimates by iteration")
    for k, axes in enumerate(panel.subplots(1, len(names), squeeze=False)[0]):
        axes.step(details["steps"].numpy(), details["estimates"][:, k].numpy(), where="post")
        label(axes, "evaluations", names[k])
