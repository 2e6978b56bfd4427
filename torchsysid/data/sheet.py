"""Named columns as they came, from arrays, a DataFrame or a file."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from torchsysid.data.cells import factorized, numbers


@dataclass(frozen=True)
class Sheet:
    """Named columns of one length, which know where in a file or a larger table each row came from."""

    names: list[str]
    values: list[Any]
    rows: np.ndarray
    file: str | None = None
    faults: dict[int, str] = field(default_factory=dict)
    """Why a column cannot be read as numbers. That is an error only once the column is used."""

    @classmethod
    def copy_of(cls, table: pd.DataFrame | Mapping[str, Any]) -> Sheet:
        if not isinstance(table, pd.DataFrame | Mapping):
            raise TypeError(
                f"Data takes a DataFrame or a mapping of column names to arrays, not a "
                f"{type(table).__name__}. To read a file, use sysid.read_csv(path)"
            )
        items = list(table.items())
        if isinstance(table, pd.DataFrame):
            levels = [name for name in table.index.names if name is not None and name not in table.columns]
            items = [(name, table.index.get_level_values(name)) for name in levels] + items
        names = [str(name) for name, _ in items]
        values = [_array(str(name), column) for name, column in items]
        lengths = {name: len(column) for name, column in zip(names, values, strict=True) if column.ndim}
        if len(set(lengths.values())) > 1:
            raise ValueError(f"all columns must have one length, but they have {lengths}. Pad with NaN")
        count = max(lengths.values(), default=0)
        return cls(names, [v if v.ndim else np.full(count, v) for v in values], np.arange(count))

    def take(self, rows: np.ndarray) -> Sheet:
        return replace(self, values=[column[rows] for column in self.values], rows=self.rows[rows])

    def locate(self, column: int, row: int) -> str:
        place = f"line {self.rows[row]} of {self.file}" if self.file else f"row {self.rows[row]}"
        return f"column {self.names[column]!r}, {place}"

    def readable(self, column: int) -> Any:
        """The column as it came, unless it has a fault."""
        if column in self.faults:
            raise ValueError(self.faults[column])
        return self.values[column]

    def numbers(self, column: int) -> np.ndarray:
        """A float64 copy of the column, NaN where a cell is missing."""
        return numbers(self.readable(column), partial(self.locate, column))

    def labels(self, column: int) -> tuple[np.ndarray, list[Hashable]]:
        """Each row's position among the column's labels, and those labels in order of first appearance."""
        codes, unique = factorized(self.values[column])
        unique = pd.Index(unique) if unique.dtype.kind in "mM" else unique
        labels = [label.item() if isinstance(label, np.generic) else label for label in unique]
        blank = (codes < 0) | (codes == labels.index("")) if "" in labels else codes < 0
        if blank.any():
            place = self.locate(column, int(blank.argmax()))
            raise ValueError(f"{place}: the experiment's label is missing. Give every row its label")
        return codes, labels

    def frame(self, columns: Sequence[int], added: Mapping[str, Any]) -> pd.DataFrame:
        """A copy of these columns, and then the ``added`` ones. Names may repeat."""
        values = [self.values[i] for i in columns] + list(added.values())
        names = [self.names[i] for i in columns] + list(added)
        if values and all(column.dtype == np.float64 for column in values):  # several times quicker
            return pd.DataFrame(np.array(values).T, columns=names, copy=False)
        frame = pd.DataFrame(dict(enumerate(values)), index=pd.RangeIndex(len(self.rows)))
        frame.columns = names
        return frame


def _array(name: str, column: Any) -> Any:
    """A copy of a column as a NumPy array, or as a pandas array if it holds dates with a time zone."""
    if isinstance(column, Tensor):
        column = (column.double() if column.is_floating_point() else column).numpy(force=True)
    elif isinstance(getattr(column, "dtype", None), pd.DatetimeTZDtype):
        return pd.array(column, copy=True)
    elif isinstance(column, pd.Series | pd.Index):  # pandas 2.2 gives np.array its own memory
        column = np.asarray(column)
    elif isinstance(column, np.ma.MaskedArray):
        column = np.ma.filled(column.astype(np.float64), np.nan)
    array = np.array(column)
    if array.dtype.kind in "USc":
        array = np.array(column, dtype=object)
    if array.shape[1:] == (1,):
        array = array[:, 0]
    if array.ndim > 1:
        raise ValueError(f"column {name!r} has shape {list(array.shape)}. Give each variable its own column")
    return array
