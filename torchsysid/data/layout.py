"""Finding the table in a text: its delimiter, its header, and the rows that are data."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import filterfalse, islice

from torchsysid.data.cells import is_missing, loose, matches, number

DELIMITERS = ("\t", ";", ",", "|", " ")
"""In order of preference: a semicolon wins over the decimal commas beside it."""

HEAD_LINES = 500
_COMMENT = re.compile(r"\s*#+(\s|$)")
_DASHES = {"-", "--", "\u2013", "\u2014"}
_SUMMARIES = {"total", "totals", "grandtotal", "sum", "mean", "average"}

Row = tuple[str, ...]


@dataclass(frozen=True)
class Header:
    """The column names, the line that holds them (counted from 1), and the delimiter between them."""

    names: list[str]
    line: int
    delimiter: str


def find_header(text: str, file: str, time: str | None, delimiter: str | None, line: int | None) -> Header:
    """Choose the delimiter that shows the time's name and the most numbers, and the header with it."""
    head = list(islice(io.StringIO(text, newline=None), max(HEAD_LINES, line or 0)))
    candidates = []
    # All the delimiters that do not occur give the same single column, so the first stands for them.
    joined = "".join(head)
    absent = [mark for mark in DELIMITERS if mark not in joined][1:]
    for mark in [mark for mark in DELIMITERS if mark not in absent] if delimiter is None else [delimiter]:
        rows = {n: _split(raw, mark) for n, raw in enumerate(head, 1) if line is None or n >= line}
        rows = {n: cells for n, cells in rows.items() if any(cells)}
        if rows:
            best = line if line in rows else _header_line(rows, head, time)
            below = islice((cells for n, cells in rows.items() if n > best), 20)
            count = sum(_is_number(cell) for cells in below for cell in cells[: len(rows[best])])
            named = _names_time(rows[best], time)
            candidates.append(((named and count > 0, count, named), Header(rows[best], best, mark)))
    if not candidates:
        raise ValueError(f"{file} is empty. It needs a row of column names, and rows of data below it")
    header = max(candidates, key=lambda candidate: candidate[0])[1]
    if line is None and not _words(header.names):
        raise ValueError(f"{file} has no row of column names. Add one above line {header.line}")
    return header


def data_rows(text: str, file: str, header: Header, timed: bool) -> tuple[list[Row], list[int]]:
    """The rows of data, padded to the header's width, and their lines.

    With times, empty rows, a row of units and footnotes are passed over. Without times, a row's position
    is its time, so a row of empty cells stays as a row of missing measurements.
    """
    width = len(header.names)
    rows, lines = [], []
    for line, cells in _records(text, file, header):
        joined = "".join(cells).strip()
        if not joined and (timed or len(cells) <= 1 < width):
            continue
        if joined.startswith("#") and _COMMENT.match(cells[0]) and not any(map(_is_number, cells[1:])):
            continue
        rows.append(tuple(cells))
        lines.append(line)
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
    for i, row in enumerate(rows):
        if len(row) != width:
            rows[i] = _fitted(row, header, f"line {lines[i]} of {file}")
    return rows, lines


def _reader(lines: Iterable[str], delimiter: str, strict: bool) -> Iterator[list[str]]:
    # Without the spaces at a line's end, a quote there closes its cell and aligned columns gain no cell.
    trimmed = (line.rstrip(" \n") + "\n" for line in lines)
    return csv.reader(trimmed, delimiter=delimiter, skipinitialspace=True, strict=strict)


def _records(text: str, file: str, header: Header) -> Iterator[tuple[int, list[str]]]:
    """Each record below the header, with its first line."""
    reader = _reader(islice(io.StringIO(text, newline=None), header.line, None), header.delimiter, True)
    line = header.line + 1
    try:
        for cells in reader:
            yield line, cells
            line = header.line + reader.line_num + 1  # type: ignore[attr-defined]
    except csv.Error as error:
        raise ValueError(f"line {line} of {file} is not valid CSV ({error}). Check its quotes") from None


def _split(line: str, delimiter: str) -> list[str]:
    """One line's cells. A header may be a comment, as NumPy writes it."""
    bare = line.lstrip("#")[: csv.field_size_limit() - 1]
    return [cell.strip() for cell in next(_reader([bare], delimiter, False))]


def _header_line(rows: dict[int, list[str]], head: list[str], time: str | None) -> int:
    """The line that names the time and has the most words: a title or a row of settings has fewer."""
    words = [_words(filterfalse(is_missing, cells)) for cells in rows.values()]

    def rank(item: tuple[int, int, int]) -> tuple[bool, bool, int, bool]:
        line, count, following = item
        named = _names_time(rows[line], time)
        plain = count > 0 and not head[line - 1].startswith("#")
        return named, plain, count, not named and following < count

    return max(zip(rows, words, [*words[1:], 0], strict=True), key=rank)[0]


def _names_time(cells: list[str], time: str | None) -> bool:
    return time is not None and _words(cells) > 0 and bool(matches(time, cells))


def _is_number(cell: str) -> bool:
    return not is_missing(cell) and (number(cell, ".") is not None or number(cell, ",") is not None)


def _words(cells: Iterable[str]) -> int:
    """How many cells are neither empty, nor numbers, nor dates."""
    return sum(bool(re.match(r"\s*[-+.,\u2212]*[^-+.,\u2212\d\s]", cell)) for cell in cells)


def _is_units(row: Row) -> bool:
    return not any(re.search(r"\d\d|^[-+\s]*[\d.,]*\d(?!/\D)", cell) for cell in row)


def _may_be_units(rows: list[Row]) -> bool:
    """Whether the first row has the dash of a pure number. A label that comes again makes it data."""
    first = [cell.strip() for cell in rows[0]]
    if not (_is_units(rows[0]) and _DASHES.intersection(first)):
        return False
    labels = {(i, cell) for i, cell in enumerate(first) if not is_missing(cell)}
    return labels.isdisjoint((i, cell.strip()) for row in rows[1:] for i, cell in enumerate(row))


def _is_footnote(row: Row) -> bool:
    return _words(row[:1]) == 1 and not "".join(row[1:]).strip()


def _refuse_summary(rows: list[Row], lines: list[int], file: str) -> None:
    if len(rows) > 1 and rows[-1]:
        label = rows[-1][0]
        if loose(label).rstrip(":") in _SUMMARIES and not any(row[:1] == (label,) for row in rows[:-1]):
            raise ValueError(f"line {lines[-1]} of {file} is a summary ({label!r}), not data. Delete it")


def _fitted(row: Row, header: Header, place: str) -> Row:
    """A row of another width than the header's, if only empty cells at its end make the difference."""
    width = len(header.names)
    named = max(i for i, name in enumerate(header.names, 1) if name)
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
