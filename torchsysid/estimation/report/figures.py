"""What all figures share. They need no screen, and show names as plain text."""

from __future__ import annotations

import io
import math
from typing import Any

import matplotlib.figure
from matplotlib.axes import Axes


class Figure(matplotlib.figure.Figure):
    """A figure that a notebook shows although pyplot has never been used. ``plt.figure(figure)`` adopts it."""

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
