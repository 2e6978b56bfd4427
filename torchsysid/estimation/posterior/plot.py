"""The pairs plot of a posterior."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from torchsysid.estimation.report.figures import Figure, label

_MOST_DOTS = 2000


def plot_pairs(names: Sequence[str], draws: np.ndarray) -> Figure:
    """Each entry's histogram by chain on the diagonal, and each pair's draws below. ``[chain, draw, n]``."""
    n = len(names)
    figure = Figure(figsize=(1.5 + 1.7 * n, 1.2 + 1.7 * n), layout="constrained")
    grid = figure.subplots(n, n, sharex="col", squeeze=False)
    pooled = draws.reshape(-1, n)
    dots = pooled[:: max(len(pooled) // _MOST_DOTS, 1)]
    for (row, column), axes in np.ndenumerate(grid):
        if column > row:
            axes.remove()
            continue
        if column == row:
            _, bins, _ = axes.hist(pooled[:, row], bins=30, density=True, color="C0", alpha=0.35)
            for chain in draws:
                axes.hist(chain[:, row], bins=bins, density=True, histtype="step", color="C0", linewidth=0.5)
            axes.set_yticks([])
        else:
            axes.plot(dots[:, column], dots[:, row], ".", markersize=2, alpha=0.3)
            axes.tick_params(labelleft=column == 0)
        axes.locator_params(nbins=3)
        x, y = names[column] * (row == n - 1), names[row] * (column == 0 < row)
        label(axes, x, y, title=names[row] * (column == row))
    return figure
