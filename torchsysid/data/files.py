"""Reading a CSV file as people and spreadsheets save it."""

from __future__ import annotations

import codecs
import contextlib
import os
import re
from collections.abc import Mapping
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import IO, Any

import numpy as np

from torchsysid.data.cells import Locate, is_missing, matches, not_a_number, number
from torchsysid.data.clean import clean_columns
from torchsysid.data.layout import data_rows, find_header
from torchsysid.data.table import Data, Sheet

MAX_BYTES = 256 * 2**20
_FIRST_LINES = re.compile(r"([^\r\n]*\r?\n)(?:[^\r\n]*\r?\n){1,3}")
_ENCODINGS = ["utf-8", "windows-1252"]
_USUAL_MARK = {";": ",", ",": "."}


def read_csv(
    path: str | os.PathLike[str] | IO[Any],
    *,
    time: str | None = "t",
    experiment: str | None = None,
    sd: Mapping[str, float | str] | None = None,
    date_format: str | None = None,
    delimiter: str | None = None,
    decimal: str | None = None,
    header_line: int | None = None,
    encoding: str | None = None,
) -> Data:
    """Read a table of at most 256 MB from a path or an open file. The first four options are ``Data``'s.

    The others are found from the file, and are needed only where an error asks for one.

    Args:
        delimiter: by default a comma, a semicolon, a tab, a bar or spaces.
        decimal: ``"."`` or ``","``. The other one may then group thousands.
        header_line: the line of the column names, counted from 1. What is above it is passed over.
        encoding: by default what a byte-order mark says, or else UTF-8, or else Windows-1252.
    """
    if decimal not in (None, ".", ","):
        raise ValueError(f"decimal must be '.' or ',', not {decimal!r}")
    if delimiter is not None and len(delimiter) != 1:
        raise ValueError(f"delimiter must be one character, such as ';' or ' ', not {delimiter!r}")
    if encoding is not None:
        codecs.lookup(encoding)  # a misspelt name would otherwise be passed over
    file, text = _read(path, encoding)
    label = experiment or "experiment"
    as_text = [label, time] if time and date_format else [label]
    sheet = _clean_sheet(text, file, time, delimiter, decimal, as_text) if header_line in (None, 1) else None
    if sheet is None:
        header = find_header(text, file, time, delimiter, header_line)
        rows, lines = data_rows(text, file, header, timed=time is not None)
        kept = [i for i, name in enumerate(header.names) if name]
        cells = [np.fromiter(map(itemgetter(i), rows), object, len(rows)) for i in kept]
        sheet = Sheet([header.names[i] for i in kept], cells, np.array(lines), file)
        del text, rows, lines
        texts = _positions(as_text, sheet.names)
        _convert(sheet, [i for i in range(len(kept)) if i not in texts], header.delimiter, decimal)
    for i in matches(label, sheet.names):
        sheet.values[i] = _labels(sheet.values[i])
    return Data(sheet, time=time, experiment=experiment, sd=sd, date_format=date_format)


def _positions(wanted: list[str], names: list[str]) -> set[int]:
    return {i for name in wanted for i in matches(name, names)}


def _clean_sheet(
    text: str, file: str, time: str | None, delimiter: str | None, decimal: str | None, as_text: list[str]
) -> Sheet | None:
    """The table, if the first line is its header and the rest is plain numbers with one reading."""
    start = _FIRST_LINES.match(text)
    if start is None or decimal == ",":
        return None
    try:
        header = find_header(start[0], file, time, delimiter, None)
    except ValueError:  # the header may be further down
        return None
    # Between semicolons, 1.234 may be a thousand and more.
    plain = header.delimiter in ",\t|" or (header.delimiter == ";" and decimal == ".")
    if header.line != 1 or not plain:
        return None
    columns = clean_columns(text[start.end(1) :], header, _positions(as_text, header.names))
    if columns is None:
        return None
    kept = [i for i, name in enumerate(header.names) if name]
    lines = np.arange(2, 2 + len(columns[0]))
    return Sheet([header.names[i] for i in kept], [columns[i] for i in kept], lines, file)


def _read(path: str | os.PathLike[str] | IO[Any], encoding: str | None) -> tuple[str, str]:
    """The file's name and its text."""
    if isinstance(path, str | os.PathLike):
        path = Path(path).expanduser()
        file = path.name
        _check_size(file, path.stat().st_size)
        raw: Any = path.read_bytes()
    else:
        file, raw = "the file", path.read(MAX_BYTES + 1)
        _check_size(file, len(raw))
    if not raw:
        return file, ""
    if isinstance(raw, bytes):
        from bs4 import UnicodeDammit

        raw = UnicodeDammit(raw, [encoding] if encoding else [], user_encodings=_ENCODINGS).unicode_markup
    if "\0" in raw[:1000]:
        raise ValueError(
            f"{file} is not text. Save a spreadsheet as CSV, unpack an archive, or name the file's encoding "
            "with encoding=..."
        )
    return file, raw.removeprefix("\ufeff")


def _check_size(file: str, size: int) -> None:
    if size > MAX_BYTES:
        raise ValueError(
            f"{file} is larger than {MAX_BYTES >> 20} MB, the limit of read_csv. Load the columns that the "
            "model needs with pandas, and pass the DataFrame to sysid.Data"
        )


def _labels(cells: np.ndarray) -> np.ndarray:
    """Experiment labels: numbers if they all are, unless that would merge two, such as 1.1 and 1.10."""
    text = np.array([cell.strip() for cell in cells], dtype=object)
    values = _reading(text, ".")
    if values is None or np.isnan(values).any() or len(np.unique(values)) < len(set(text)):
        return text
    return values


def _reading(cells: np.ndarray, decimal: str) -> np.ndarray | None:
    """The column's numbers with this decimal mark, or None if some cell is then no number."""
    if "_" not in "".join(cells):  # Python would read 1_2 as 12
        for dtype in (np.int64, np.float64) if decimal == "." else (np.int64,):
            with contextlib.suppress(ValueError, OverflowError):
                return cells.astype(dtype)
    values = np.empty(len(cells))
    for row, cell in enumerate(cells):
        value = number(cell, decimal)
        if value is None:
            return None
        values[row] = value
    return values


def _convert(sheet: Sheet, columns: list[int], delimiter: str, decimal: str | None) -> None:
    """Turn the columns that hold numbers into numbers, and note the fault of each that nearly does."""
    readings = {
        i: {
            mark: values
            for mark in decimal or ".,"
            if (values := _reading(sheet.values[i], mark)) is not None
        }
        for i in columns
    }
    shown = {mark for found in readings.values() if len(found) == 1 for mark in found}
    for i, found in readings.items():
        cells, locate = sheet.values[i], partial(sheet.locate, i)
        if not found:
            if fault := _fault(cells, decimal or ".,", locate):
                sheet.faults[i] = fault
        elif len(found) == 1 or np.array_equal(found["."], found[","], equal_nan=True):
            sheet.values[i] = next(iter(found.values()))
        else:
            row = int((~np.isclose(found["."], found[","], rtol=0, atol=0, equal_nan=True)).argmax())
            if mark := _settled_mark("," if "," in cells[row] else ".", shown, delimiter):
                sheet.values[i] = found[mark]
            else:
                sheet.faults[i] = (
                    f"{locate(row)}: {cells[row]!r} is ambiguous. Pass decimal='.' if it is "
                    f"{found['.'][row]:g}, or decimal=',' if it is {found[','][row]:g}"
                )


def _settled_mark(written: str, shown: set[str], delimiter: str) -> str | None:
    """The decimal mark of a column like 1.234, from the marks that other columns show and the delimiter."""
    if shown == {written} or (not shown and written == _USUAL_MARK.get(delimiter, ".")):
        return written
    if len(shown) == 1 and _USUAL_MARK.get(delimiter) != written:
        return next(iter(shown))
    return None


def _fault(cells: np.ndarray, marks: str, locate: Locate) -> str | None:
    """What is wrong with a column that starts with a number. Any other is left as text."""
    first = next(cell for cell in cells if not is_missing(cell))
    if all(number(first, mark) is None for mark in marks):
        return None
    possible = set(marks)
    for row, cell in enumerate(cells):
        fitting = {mark for mark in marks if number(cell, mark) is not None}
        if not fitting & possible:
            if fitting:
                return f"{locate(row)}: {cell!r} has another decimal mark than the cells above. Use one mark"
            return not_a_number(locate(row), cell)
        possible &= fitting
    return None
