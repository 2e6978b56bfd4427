"""The known standard deviations of measurements: a number or a column for each output."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from torchsysid.data.table import Data


def checked_sd(sd: Mapping[str, Any]) -> dict[str, float | str]:
    """A copy of the option ``sd``, with each value a positive float or a name."""
    if not isinstance(sd, Mapping):
        raise TypeError(f"sd must map outputs to numbers or columns, as in sd={{'y': 0.1}}, not {sd!r}")
    for key, given in sd.items():
        if not (
            isinstance(given, str) or (given is not None and np.ndim(given) == 0 and 0 < given < math.inf)
        ):
            raise ValueError(f"sd[{key!r}] must be a positive number or a column's name, not {given!r}")
    return {key: given if isinstance(given, str) else float(given) for key, given in sd.items()}


def sd_column(data: Data, output: str, name: str) -> np.ndarray:
    """The column ``name`` where ``output`` is measured, and 1 elsewhere."""
    values, measured = data.column(name), ~np.isnan(data.column(output))
    wrong = measured & ~(values > 0)
    if wrong.any():
        row = int(wrong.argmax())
        found = "missing" if np.isnan(values[row]) else f"{values[row]:g}"
        raise ValueError(
            f"{data.locate(name, row)}: the standard deviation of {output!r} is {found}. Give a positive "
            "number, or leave the measurement empty too"
        )
    return np.where(measured, values, 1.0)
