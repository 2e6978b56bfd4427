"""A file's columns of text as numbers, with the decimal mark that the file shows."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from functools import partial

import numpy as np

from torchsysid.data.cells import Locate, is_missing, not_a_number, number
from torchsysid.data.sheet import Sheet

_USUAL_MARK = {";": ",", ",": "."}
_OTHER_MARK = {".": ",", ",": "."}


def convert(sheet: Sheet, columns: Sequence[int], delimiter: str, decimal: str | None) -> str:
    """Turn the columns that hold numbers into numbers, and note the fault of each that nearly does.

    Returns the decimal mark that the file shows, or else the one that is usual beside its delimiter.
    """
    by_column = {i: readings(sheet.values[i], decimal or ".,") for i in columns}
    shown = {mark for found in by_column.values() if len(found) == 1 for mark in found}
    for i, found in by_column.items():
        cells, locate = sheet.values[i], partial(sheet.locate, i)
        if not found:
            if fault := _fault(cells, decimal or ".,", locate):
                sheet.faults[i] = fault
        elif len(found) == 1 or found["."] is found[","]:
            sheet.values[i] = next(iter(found.values()))
        else:
            row = int((np.nan_to_num(found["."]) != np.nan_to_num(found[","])).argmax())
            if mark := _settled_mark("," if "," in cells[row] else ".", shown, delimiter):
                sheet.values[i] = found[mark]
            else:
                sheet.faults[i] = (
                    f"{locate(row)}: {cells[row]!r} is ambiguous. Pass decimal='.' if it is "
                    f"{found['.'][row]:g}, or decimal=',' if it is {found[','][row]:g}"
                )
    return decimal or (shown.pop() if len(shown) == 1 else _USUAL_MARK.get(delimiter, "."))


def readings(cells: Sequence[str], marks: str) -> dict[str, np.ndarray]:
    """The column's numbers by each decimal mark that suits all its cells. Equal readings are one array."""
    joined = "".join(cells)
    if "." not in joined and "," not in joined:
        values = _reading(cells, joined, ".")
        return {} if values is None else dict.fromkeys(marks, values)
    found = {mark: values for mark in marks if (values := _reading(cells, joined, mark)) is not None}
    if len(found) == 2 and np.array_equal(found["."], found[","], equal_nan=True):
        found[","] = found["."]
    return found


def _reading(cells: Sequence[str], joined: str, mark: str) -> np.ndarray | None:
    """The column's numbers with this decimal mark, or None if some cell is then no number."""
    if _OTHER_MARK[mark] not in joined and "_" not in joined:  # Python would read 1_2 as 12
        plain = cells if mark == "." else [cell.replace(",", ".") for cell in cells]
        plain = plain if all(plain) else [cell or "nan" for cell in plain]
        for dtype in (np.float64,) if mark in joined else (np.int64, np.float64):
            with contextlib.suppress(ValueError, OverflowError):
                return np.array(plain, dtype)
    values = []
    for cell in cells:
        if (value := number(cell, mark)) is None:
            return None
        values.append(value)
    return np.array(values)


def _settled_mark(written: str, shown: set[str], delimiter: str) -> str | None:
    """The decimal mark of a column like 1.234, from the marks that other columns show and the delimiter."""
    if shown == {written} or (not shown and written == _USUAL_MARK.get(delimiter, ".")):
        return written
    if len(shown) == 1 and _USUAL_MARK.get(delimiter) != written:
        return next(iter(shown))
    return None


def _fault(cells: Sequence[str], marks: str, locate: Locate) -> str | None:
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
