"""The rows of a large file, read by pandas as its first rows were. Anything irregular is declined."""

from __future__ import annotations

import io
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.lib import NumpyVersion

from torchsysid.data.cells import MISSING, changes, is_missing
from torchsysid.data.header import Header
from torchsysid.data.rows import is_summary
from torchsysid.data.sheet import Sheet

_MISSING = {spelt(mark) for mark in MISSING for spelt in (str.lower, str.upper, str.title)} | {"NaN"}
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d(:\d\d(\.\d+)?)?Z?)?")
#: Before version 3.1, pandas' default parser could miss a number's last bit.
_EXACT: dict[str, Any] = {"float_precision": "round_trip"} if NumpyVersion(pd.__version__) < "3.1.0" else {}


class Sample(NamedTuple):
    """Some rows as they were read. ``times`` has the position of the sheet's time column, if any."""

    sheet: Sheet
    lines: list[str]
    header: Header
    decimal: str
    times: list[int]


def read_like(sample: Sample, source: Path | bytes, encoding: str, iso_dates: bool) -> Sheet | None:
    """All the rows from the sample's first on, or None if some line needs a closer look."""
    # Later rows may settle an ambiguous decimal mark.
    if sample.sheet.faults or not len(sample.sheet.rows):
        return None
    first, names = int(sample.sheet.rows[0]), sample.sheet.names
    if any(line.count('"') % 2 for line in sample.lines[: first - 1]):
        return None  # pandas would count the lines that an open quote joins as one
    try:
        frame = pd.read_csv(
            io.BytesIO(source) if isinstance(source, bytes) else source,
            decimal=sample.decimal,
            encoding=encoding,
            compression=None,
            skip_blank_lines=False,
            keep_default_na=False,
            **_line_options(sample, first),
            **_column_options(sample, iso_dates),
            **_EXACT,
        )
    except (ValueError, TypeError):
        return None
    columns = [column.array if column.dtype.kind == "M" else column.to_numpy() for _, column in frame.items()]
    # pandas makes an index of the cells for which it has no name.
    if not (isinstance(frame.index, pd.RangeIndex) and _fills_header(columns, sample.header)):
        return None
    values = [columns[position] for position in sample.header.named]
    sheet = _data_rows(Sheet(names, values, np.arange(first, first + len(frame)), sample.sheet.file), sample)
    if sheet is None or any(map(_has_odd_quotes, columns)):
        return None
    if is_summary(str(columns[0][sheet.rows[-1] - first])) or is_summary(str(sheet.values[0][-1])):
        return None
    for i, (column, cells) in enumerate(zip(sheet.values, sample.sheet.values, strict=True)):
        if cells.dtype.kind == "i" and np.abs(column).max() < 2**53 and (column == column.round()).all():
            sheet.values[i] = column.astype(np.int64)
    return sheet


def _line_options(sample: Sample, first: int) -> dict[str, Any]:
    """Passing over lines or spaces slows pandas by a quarter, so each is asked for only where it is needed."""
    mark, (above, row) = sample.header.delimiter, sample.lines[first - 2 : first]
    options = {
        "sep": r"\s+" if mark == " " else mark,
        "skipinitialspace": f"{mark} " in row or row[:1] == " ",
    }
    if first == 2 and mark != " " and above[0] != "#" and not row.rstrip(' "').endswith(mark):
        return options | {"header": 0, "names": range(len(sample.header.names))}
    return options | {"header": None, "skiprows": first - 1}


def _column_options(sample: Sample, iso_dates: bool) -> dict[str, Any]:
    """Each column's type is stated, so that a cell of another kind raises."""
    types: dict[int, Any] = dict.fromkeys(range(len(sample.header.names) + 1), object)
    dates = []
    for i, (position, cells) in enumerate(zip(sample.header.named, sample.sheet.values, strict=True)):
        if cells.dtype.kind != "O":
            types[position] = np.float64
        elif i in sample.times and iso_dates and all(map(_ISO_DATE.fullmatch, cells)):
            dates.append(position)
            del types[position]
    options = {"dtype": types, "na_values": {k: _MISSING for k, kind in types.items() if kind is np.float64}}
    return options | ({"parse_dates": dates, "date_format": "ISO8601"} if dates else {})


def _fills_header(columns: list[Any], header: Header) -> bool:
    """Whether the rows are as wide as the header, a delimiter at their end aside."""
    width = len(header.names)
    if header.delimiter == " ":  # a short row does not show which cell it lacks
        return len(columns) == width and not _empty(columns[-1]).any()
    beyond = columns[header.named[-1] + 1 :] if len(columns) > width else []
    return width <= len(columns) <= width + 1 and all(_empty(column).all() for column in beyond)


def _empty(column: Any) -> np.ndarray:
    return np.asarray(pd.isna(column) if column.dtype.kind in "fM" else column == "")


def _has_odd_quotes(column: Any) -> bool:
    """Whether a cell holds a line break, which puts the lines' numbers out, or a quote that a space hid."""
    if column.dtype.kind != "O":
        return False
    joined = "\0" + "\0".join(column[changes(column)])
    return "\n" in joined or "\r" in joined or re.search('\0 +"', joined) is not None


def _data_rows(sheet: Sheet, sample: Sample) -> Sheet | None:
    """Without the empty rows. None if a row without a number may be a comment, a footnote or a step."""
    numeric = [column for column in sheet.values if column.dtype.kind in "fM"]
    if not numeric:
        return None
    bare = np.flatnonzero(_empty(numeric[0]))
    for column in numeric[1:]:
        bare = bare[_empty(column[bare])]
    if sample.times and (times := sheet.values[sample.times[0]]).dtype.kind == "O":
        bare = bare[[not cell[:1].isdigit() for cell in times[bare]]]
    if not len(bare):
        return sheet
    texts = (cell for column in sheet.values if column.dtype.kind == "O" for cell in column[bare])
    if not sample.times or not all(map(is_missing, texts)):
        return None
    return sheet.take(np.delete(np.arange(len(sheet.rows)), bare))
