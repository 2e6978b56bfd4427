"""Finding the table in a text: its delimiter, its header, and the rows that are data."""

from __future__ import annotations

import csv
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import filterfalse, islice
from typing import Any

from torchsysid.data.cells import is_missing, loose, matches, number

DELIMITERS = ("\t", ";", ",", "|", " ")
"""In order of preference: a semicolon wins over the decimal commas beside it."""

#: The lines in which the header is looked for, and the rows below it by which it is judged.
HEAD_LINES, BELOW = 500, 20
_COMMENT = re.compile(r"\s*#+(\s|$)")
_WORD = re.compile(r"\s*[-+.,\u2212]*[^-+.,\u2212\d\s]")
_STARTS_WITH_NUMBER = re.compile(r" *[-+]?\d")
_NO_UNIT = re.compile(r"\d\d|^[-+\s]*[\d.,]*\d(?!/\D)")  # a number or a date, unlike m3 and 1/s
_DASHES = {"-", "--", "\u2013", "\u2014"}
_SUMMARIES = {"total", "totals", "grandtotal", "sum", "mean", "average"}

Row = tuple[str, ...]


@dataclass(frozen=True)
class Header:
    """The column names, the line that holds them (counted from 1), and the delimiter between them."""

    names: list[str]
    line: int
    delimiter: str

    @cached_property
    def named(self) -> list[int]:
        """The positions of the columns that have a name. The others are dropped."""
        return [i for i, name in enumerate(self.names) if name]


def find_header(
    lines: list[str], file: str, time: str | None, delimiter: str | None, line: int | None
) -> Header:
    """Choose the delimiter that shows the time's name and the most numbers, and the header with it."""
    head, marks = lines[: max(HEAD_LINES, line or 0)], DELIMITERS if delimiter is None else (delimiter,)
    joined, candidates = "".join(head), []
    if line in (None, 1) and (plain := _plain_header(head, joined, time, marks)):
        return plain
    # The header is not deep within a run of lines that start with a number.
    wordy = [n for n, raw in enumerate(head, 1) if n == line or not _STARTS_WITH_NUMBER.match(raw)]
    near = sorted({k for n in (1, *wordy) for k in range(max(n, line or 1), min(n + BELOW, len(head)) + 1)})
    # All the delimiters that do not occur give the same single column, so the first stands for them.
    absent = [mark for mark in marks if mark not in joined][1:]
    for mark in [mark for mark in marks if mark not in absent]:
        rows = {n: _split(head[n - 1], mark) for n in near}
        rows = {n: cells for n, cells in rows.items() if any(cells)}
        if rows:
            best = line if line in rows else _header_line(rows, head, time)
            below = islice((cells for n, cells in rows.items() if n > best), BELOW)
            count = sum(_is_number(cell) for cells in below for cell in cells[: len(rows[best])])
            named = _names_time(rows[best], time)
            candidates.append(((named and count > 0, count, named), Header(rows[best], best, mark)))
    if not candidates:
        raise ValueError(f"{file} is empty. It needs a row of column names, and rows of data below it")
    header = max(candidates, key=lambda candidate: candidate[0])[1]
    if line is None and not _words(header.names):
        raise ValueError(f"{file} has no row of column names. Add one above line {header.line}")
    return header


def data_rows(body: list[str], file: str, header: Header, timed: bool) -> tuple[list[Row], list[int]]:
    """The rows of data in the lines below the header, padded to the header's width, and their lines.

    With times, empty rows, a row of units and footnotes are passed over. Without times, a row's position
    is its time, so a row of empty cells stays as a row of missing measurements.
    """
    width = len(header.names)
    rows, lines = [], []
    reader = _reader(body, header.delimiter, strict=True)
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


def _plain_header(head: list[str], joined: str, time: str | None, marks: tuple[str, ...]) -> Header | None:
    """The first line, if it is all words, has numbers below it, and is as wide as every other line."""
    found = [mark for mark in marks if mark != " " and mark in head[0]]
    if len(found) != 1 or len(head) < 2 or head[0].startswith("#"):
        return None
    names = _split(head[0], found[0])
    if time is not None and not matches(time, names):
        return None
    if '"' in joined:
        is_even = set(map(len, _reader(head, found[0], strict=False))) == {len(names)}
    else:
        is_even = joined.count(found[0]) == len(head) * (len(names) - 1)
    is_plain = is_even and _words(filterfalse(is_missing, names)) == len(names)
    is_plain = is_plain and any(map(_is_number, _split(head[1], found[0])))
    return Header(names, 1, found[0]) if is_plain else None


def _is_filler(cells: list[str], width: int, timed: bool) -> bool:
    """Whether it is a comment, or an empty row that is no step."""
    if cells and "#" in cells[0] and _COMMENT.match(cells[0]):
        return not any(map(_is_number, cells[1:]))
    return all(map(is_missing, cells)) if timed else len(cells) <= 1 < width and not "".join(cells).strip()


def _reader(lines: Iterable[str], delimiter: str, strict: bool) -> Any:
    # Without the spaces at a line's end, a quote there closes its cell and aligned columns gain no cell.
    trimmed = (line.rstrip(" ") + "\n" for line in lines)
    return csv.reader(trimmed, delimiter=delimiter, skipinitialspace=True, strict=strict)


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
    return sum(map(bool, map(_WORD.match, cells)))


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
    return _words(row[:1]) == 1 and not "".join(row[1:]).strip()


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
