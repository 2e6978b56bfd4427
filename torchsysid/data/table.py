"""A table of measurements and inputs, in one or several experiments."""

from __future__ import annotations

import copy
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from torchsysid.data.cells import loose, matches, unused_name
from torchsysid.data.deviations import checked_sd, sd_column
from torchsysid.data.sheet import Sheet
from torchsysid.data.times import parse_times

_TIME_WORDS = ("time", "date", "year", "month", "week", "day", "hour", "minute", "second")


class Data:
    """Measurements and inputs, one row for each time of each experiment. It copies ``table``.

    Args:
        table: a DataFrame, or a mapping of column names to arrays or tensors. An empty cell or NaN is
            a missing measurement. Rows may come in any order, and may share a time.
        time: the column of times, or ``None`` to number each experiment's rows from 0. Dates count in
            days from the earliest.
        experiment: the column of experiment labels. By default the one named "experiment", if any.
        sd: maps an output to its known standard deviation: a number or a column's name.
        date_format: a ``strptime`` format, for dates such as 01/02/2024 that have two readings.

    Attributes:
        times: ``[rows]`` float64, in the table's order.
        origin: the date at time 0, or ``None`` if the times are not dates.
        order: ``[rows]``, the stable sort of the rows by experiment and time.
        offsets: ``[experiments + 1]``. Experiment ``e`` has the rows ``order[offsets[e]:offsets[e + 1]]``.
    """

    __iter__ = None  # or Python would iterate with data[0], data[1], ..., which are experiments

    def __init__(
        self,
        table: pd.DataFrame | Mapping[str, Any] | Sheet,
        *,
        time: str | None = "t",
        experiment: str | None = None,
        sd: Mapping[str, float | str] | None = None,
        date_format: str | None = None,
    ) -> None:
        self._sheet = sheet = table if isinstance(table, Sheet) else Sheet.copy_of(table)
        if not len(sheet.rows):
            raise ValueError(f"{sheet.file or 'the table'} has no rows of data")
        self._time: int | None = None
        self._experiment: int | None = None
        self._time_asked = time
        self.origin: pd.Timestamp | None = None
        if time is not None:
            self._time = self._find_time(str(time))
        if experiment is not None or self.has("experiment"):
            self._experiment = self._find("experiment" if experiment is None else str(experiment))
        unlabelled: tuple[None, list[Hashable]] = None, [0]
        codes, labels = unlabelled if self._experiment is None else sheet.labels(self._experiment)
        times = None
        if self._time is not None:
            times, dates = parse_times(
                sheet.readable(self._time), partial(sheet.locate, self._time), date_format
            )
            if dates is not None:
                self.origin, sheet.values[self._time] = dates[times.argmin()], dates.array
        self._arrange(times, codes, labels)
        self._sd = {} if sd is None else checked_sd(sd)
        for key, given in self._sd.items():
            if isinstance(given, str):
                self._find(given, f"sd[{key!r}] must be a number or the name of a column")

    def __len__(self) -> int:
        return len(self.times)

    def __repr__(self) -> str:
        return f"Data({len(self)} rows, {len(self._labels)} experiment(s), columns {self.columns})"

    def __getitem__(self, label: Hashable) -> Data:
        """The rows of one experiment, in the table's order."""
        if label not in self._labels:
            hint = f". For a column, use data.column({label!r})" if label in self._sheet.names else ""
            raise KeyError(f"there is no experiment {label!r}. The data has {_some(self.experiments)}{hint}")
        e = self._labels[label]
        rows = np.sort(self.order[self.offsets[e] : self.offsets[e + 1]])
        part = copy.copy(self)
        part._sheet = self._sheet.take(rows)
        part._arrange(self.times[rows], None, [label])
        return part

    @property
    def columns(self) -> list[str]:
        """The names of all columns, as the table spells them."""
        return list(self._sheet.names)

    @property
    def time_name(self) -> str | None:
        """The time column's name, or ``None`` if the rows are numbered."""
        return None if self._time is None else self._sheet.names[self._time]

    @property
    def experiments(self) -> list[Hashable]:
        """The labels in order of first appearance. A table without labels has the one experiment 0."""
        return list(self._labels)

    @property
    def experiment_numbers(self) -> np.ndarray:
        """``[rows]``: the position in ``experiments`` of each row's experiment, in the table's order."""
        numbers = np.empty(len(self), dtype=np.int64)
        numbers[self.order] = np.repeat(np.arange(len(self._labels)), np.diff(self.offsets))
        return numbers

    @property
    def sd(self) -> dict[str, float | str]:
        """The known standard deviations, by output."""
        return dict(self._sd)

    def has(self, name: str) -> bool:
        """Whether a column has this name, letter case and spaces aside."""
        return bool(self._matches(name))

    def column(self, name: str) -> np.ndarray:
        """A copy of one column: ``[rows]`` float64 in the table's order, NaN where a cell is missing."""
        index = self._find(name)
        if index == self._time:
            if name != self._time_asked:
                raise ValueError(
                    f"column {name!r} was taken as the time, for lack of one named {self._time_asked!r}, but "
                    f"is also used as data. Name the time column with time=...: one of {self.columns}"
                )
            return self.times.copy()
        return self._sheet.numbers(index)

    def locate(self, name: str, row: int) -> str:
        """Where a cell is, for an error message: its column, and its row or its line in the file."""
        return self._sheet.locate(self._find(name), int(row))

    def check_distinct(self, names: Sequence[str]) -> None:
        """Raise if two different names, such as "x" and "X", would read the same column."""
        seen: dict[int, str] = {}
        for name in filter(self.has, names):
            other = seen.setdefault(self._find(name), name)
            if other != name:
                raise ValueError(
                    f"{other!r} and {name!r} need a column each, but the data has {self.columns}"
                )

    def deviations(self, outputs: Sequence[str]) -> np.ndarray:
        """``[rows, outputs]``: each measurement's standard deviation, and 1 where none is given."""
        self.check_distinct(outputs)
        result = np.ones((len(self), len(outputs)))
        for key, given in self._sd.items():
            found = matches(key, outputs)
            if len(found) != 1:
                raise ValueError(f"sd names {key!r}, which is not one of the model's outputs {list(outputs)}")
            result[:, found[0]] = sd_column(self, key, given) if isinstance(given, str) else given
        return result

    def counted_from(self, origin: pd.Timestamp | None) -> Data:
        """The same rows, with their dates counted in days from ``origin``. Times that are numbers stay."""
        if self.origin is None or origin is None or self.origin is origin:
            return self
        if (origin.tz is None) != (self.origin.tz is None):
            raise ValueError(f"dates such as {self.origin} and {origin} need a time zone both, or neither")
        part = copy.copy(self)
        part.origin, part.times = origin, self.times + (self.origin - origin) / pd.Timedelta(days=1)
        part.times.flags.writeable = False
        return part

    def with_columns(self, columns: Mapping[str, np.ndarray]) -> Data:
        """The same rows, with other values in these columns."""
        part, values = copy.copy(self), list(self._sheet.values)
        for name, column in columns.items():
            values[self._find(name)] = column
        part._sheet = replace(self._sheet, values=values)
        return part

    def with_rows(self, times: np.ndarray, columns: Mapping[str, np.ndarray]) -> Data:
        """Other rows for the first experiment, with its label and on its clock."""
        clock = unused_name(columns)
        part = Data({**columns, clock: np.zeros(len(times))}, time=clock)
        part._sheet.values[-1], part.origin = times, self.origin
        part._arrange(times.copy(), None, self.experiments[:1])
        return part

    def index_frame(self, columns: Mapping[str, np.ndarray] | None = None) -> pd.DataFrame:
        """The experiment and time columns, those that the table has, and then these other ``columns``."""
        return self._sheet.frame([i for i in (self._experiment, self._time) if i is not None], columns or {})

    def to_frame(self) -> pd.DataFrame:
        """A copy of the whole table."""
        return self._sheet.frame(range(len(self._sheet.names)), {})

    def _matches(self, name: str) -> list[int]:
        # A missing temperature "T" must not be read from the time "t".
        names = self._sheet.names
        return [i for i in matches(name, names) if i != self._time or name in (names[i], self._time_asked)]

    def _find(self, name: str, advice: str = "Rename the column, or the name that asks for it") -> int:
        found, source = self._matches(name), self._sheet.file or "the data"
        if not found:
            raise ValueError(
                f"{source} has no column {name!r}. Its columns are {_some(self.columns)}. {advice}"
            )
        if len(found) > 1:
            twins = [self._sheet.names[i] for i in found]
            raise ValueError(f"the name {name!r} is ambiguous: {source} has the columns {twins}. Rename one")
        return found[0]

    def _find_time(self, name: str) -> int:
        advice = "Name the time column with time=..., or pass time=None to number the rows"
        index = self._find(name, advice)
        taken = self._sheet.names[index]
        if name == "t" and taken.strip() == "T":
            for other in self._sheet.names:
                if loose(other).startswith(_TIME_WORDS):
                    raise ValueError(
                        f"there is no column 't', and {other!r} or 'T' may be the time. {advice}"
                    )
        return index

    def _arrange(self, times: np.ndarray | None, codes: np.ndarray | None, labels: list[Hashable]) -> None:
        """Without ``codes`` all rows are of one experiment, and without ``times`` they are numbered."""
        count = len(self._sheet.rows)
        self._labels = {label: e for e, label in enumerate(labels)}
        self.offsets = np.array([0, count]) if codes is None else np.append(0, np.bincount(codes).cumsum())
        self.order = _order(count, times, codes)
        if times is None:
            times = np.empty(count)
            times[self.order] = np.arange(count) - np.repeat(self.offsets[:-1], np.diff(self.offsets))
        self.times = times
        for array in (self.times, self.order, self.offsets):
            array.flags.writeable = False


def _order(count: int, times: np.ndarray | None, codes: np.ndarray | None) -> np.ndarray:
    """The stable sort by experiment and time. Most tables are in that order already."""
    falls: Any = np.False_ if times is None else times[1:] < times[:-1]
    if codes is not None:
        falls = (codes[1:] < codes[:-1]) | (falls & (codes[1:] == codes[:-1]))
    return np.lexsort([key for key in (times, codes) if key is not None]) if falls.any() else np.arange(count)


def _some(items: list[Any], limit: int = 40) -> str:
    return str(items) if len(items) <= limit else f"{items[:limit]} and {len(items) - limit} more"
