"""How the search went."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
from matplotlib.axes import Axes

from torchsysid.estimation.report.figures import Figure, label, panels

if TYPE_CHECKING:
    from torchsysid.estimation.result import Result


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
