"""What all figures share. They need no screen, and show names as plain text."""

from __future__ import annotations

import io
import math
from typing import Any

import matplotlib.figure
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.dates import ConciseDateFormatter

from torchsysid.data.table import Data


class Figure(matplotlib.figure.Figure):
    """A figure that a notebook shows although pyplot has never been used."""

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png")
        return buffer.getvalue()


def panels(count: int, columns: int, width: float = 4.2, height: float = 2.8) -> tuple[Figure, list[Axes]]:
    """A figure with ``count`` axes, row by row."""
    rows = math.ceil(count / columns)
    figure = Figure(figsize=(0.4 + width * columns, 0.5 + height * rows), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, 1 + k) for k in range(count)]


def label(axes: Axes, x: str = "", y: str = "", title: str = "") -> None:
    plain: dict[str, Any] = {"parse_math": False, "usetex": False}
    axes.set_xlabel(x, **plain)
    axes.set_ylabel(y, **plain)
    axes.set_title(title, fontsize="medium", **plain)


def abscissa(data: Data) -> np.ndarray:
    """The rows' times, as dates if they were."""
    if data.origin is None:
        return data.times
    return (data.origin.tz_localize(None) + pd.to_timedelta(data.times, unit="D")).to_numpy()


def time_axis(axes: Axes, data: Data, y: str, title: str = "") -> None:
    if data.origin is not None:
        axes.xaxis.set_major_formatter(ConciseDateFormatter(axes.xaxis.get_major_locator()))
    else:
        axes.locator_params(axis="x", nbins=6, steps=[1, 2, 5, 10])
    label(axes, data.time_name or "row", y, title)
