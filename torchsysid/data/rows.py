"""Which of the lines below a header are rows of data."""

from __future__ import annotations

import csv
import re

from torchsysid.data.cells import count_words, is_missing, is_number, loose
from torchsysid.data.header import Header, records

_COMMENT = re.compile(r"\s*#+(\s|$)")
_NO_UNIT = re.compile(r"\d\d|^[-+\s]*[\d.,]*\d(?!/\D)")  # a number or a date, unlike m3 and 1/s
_DASHES = {"-", "--", "\u2013", "\u2014"}
_SUMMARIES = {"total", "totals", "grandtotal", "sum", "mean", "average"}

Row = tuple[str, ...]


def data_rows(body: list[str], file: str, header: Header, timed: bool) -> tuple[list[Row], list[int]]:
    """The rows of data in the lines below the header, padded to the header's width, and their lines.

    With times, empty rows, a row of units and footnotes are passed over. Without times, a row's position
    is its time, so a row of empty cells stays as a row of missing measurements.
    """
    width = len(header.names)
    rows, lines = [], []
    reader = records(body, header.delimiter, strict=True)
    line = first = header.line + 1
    try:
        for cells in reader:
            if (cells and cells[0][:1].isdigit()) or not _is_filler(cells, width, timed):
                rows.append(tuple(cells))
                lines.append(line)
            line = first + reader.line_num
    except csv.Error as error:
        raise ValueError(f"line {line} of {file} is not valid CSV ({error}). Check its quotes") from None
    while rows and (_is_footnote(rows[-1]) if timed else not "".join(rows[-1]).strip()):
        del rows[-1], lines[-1]
    if timed and rows and _is_units(rows[0]):
        del rows[0], lines[0]
    if not timed and rows and _may_be_units(rows):
        raise ValueError(
            f"line {lines[0]} of {file} has a dash and no number, and without a time column it may be a row of "
            "units or a missing measurement. Delete the line, or write NA for the dash"
        )
    _refuse_summary(rows, lines, file)
    for i in [i for i, row in enumerate(rows) if len(row) != width]:
        rows[i] = _fitted(rows[i], header, f"line {lines[i]} of {file}")
    return rows, lines


def is_summary(cell: str) -> bool:
    """Whether it is a word such as "Total"."""
    return loose(cell).rstrip(":") in _SUMMARIES


def _is_filler(cells: list[str], width: int, timed: bool) -> bool:
    """Whether it is a comment, or an empty row that is no step."""
    if cells and "#" in cells[0] and _COMMENT.match(cells[0]):
        return not any(map(is_number, cells[1:]))
    return all(map(is_missing, cells)) if timed else len(cells) <= 1 < width and not "".join(cells).strip()


def _is_units(row: Row) -> bool:
    return not any(map(_NO_UNIT.search, row))


def _may_be_units(rows: list[Row]) -> bool:
    """Whether the first row has the dash of a pure number. A label that comes again makes it data."""
    first = [cell.strip() for cell in rows[0]]
    if not (_is_units(rows[0]) and _DASHES.intersection(first)):
        return False
    labels = {(i, cell) for i, cell in enumerate(first) if not is_missing(cell)}
    return labels.isdisjoint((i, cell.strip()) for row in rows[1:] for i, cell in enumerate(row))


def _is_footnote(row: Row) -> bool:
    return count_words(row[:1]) == 1 and not "".join(row[1:]).strip()


def _refuse_summary(rows: list[Row], lines: list[int], file: str) -> None:
    if len(rows) > 1 and rows[-1]:
        label = rows[-1][0]
        if is_summary(label) and not any(row[:1] == (label,) for row in rows[:-1]):
            raise ValueError(f"line {lines[-1]} of {file} is a summary ({label!r}), not data. Delete it")


def _fitted(row: Row, header: Header, place: str) -> Row:
    """A row of another width than the header's, if only empty cells at its end make the difference."""
    width = len(header.names)
    named = header.named[-1] + 1
    if not row:
        raise ValueError(
            f"{place} is empty, and without a time column it may be a missing measurement or mean nothing. "
            "Write NA there, or delete the line"
        )
    if (len(row) > width and "".join(row[named:]).strip()) or (len(row) < width and header.delimiter == " "):
        raise ValueError(
            f"{place} has {len(row)} cells, but the header on line {header.line} has {width}: "
            f"{header.names}. Put quotes around a cell that holds {header.delimiter!r}, or pass delimiter= "
            "or header_line= if either was misjudged"
        )
    return (row + ("",) * width)[:width]
