"""Finding the table in a text: its delimiter and its header."""

from __future__ import annotations

import csv
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import filterfalse, islice
from typing import Any

from torchsysid.data.cells import count_words, is_missing, is_number, matches

DELIMITERS = ("\t", ";", ",", "|", " ")
"""In order of preference: a semicolon wins over the decimal commas beside it."""

#: The lines in which the header is looked for, and the rows below it by which it is judged.
HEAD_LINES, BELOW = 500, 20
_STARTS_WITH_NUMBER = re.compile(r" *[-+]?\d")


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
    joined = "".join(head)
    if line in (None, 1) and (plain := _plain_header(head, joined, time, marks)):
        return plain
    # The header is not deep within a run of lines that start with a number.
    wordy = [n for n, raw in enumerate(head, 1) if n == line or not _STARTS_WITH_NUMBER.match(raw)]
    near = sorted({k for n in (1, *wordy) for k in range(max(n, line or 1), min(n + BELOW, len(head)) + 1)})
    # All the delimiters that do not occur give the same single column, so the first stands for them.
    absent = [mark for mark in marks if mark not in joined][1:]
    judged = (_judged(head, near, mark, time, line) for mark in marks if mark not in absent)
    candidates = [candidate for candidate in judged if candidate is not None]
    if not candidates:
        raise ValueError(f"{file} is empty. It needs a row of column names, and rows of data below it")
    header = max(candidates, key=lambda candidate: candidate[0])[1]
    if line is None and not count_words(header.names):
        raise ValueError(f"{file} has no row of column names. Add one above line {header.line}")
    return header


def _judged(
    head: list[str], among: list[int], delimiter: str, time: str | None, line: int | None
) -> tuple[tuple[bool, int, bool], Header] | None:
    """A rank for this delimiter and the header that goes with it, unless these lines are all empty."""
    rows = {n: cells for n in among if any(cells := _split(head[n - 1], delimiter))}
    if not rows:
        return None
    best = line if line in rows else _header_line(rows, head, time)
    below = islice((cells for n, cells in rows.items() if n > best), BELOW)
    count = sum(is_number(cell) for cells in below for cell in cells[: len(rows[best])])
    named = _names_time(rows[best], time)
    return (named and count > 0, count, named), Header(rows[best], best, delimiter)


def _plain_header(head: list[str], joined: str, time: str | None, marks: tuple[str, ...]) -> Header | None:
    """The first line, if it is all words, has numbers below it, and is as wide as every other line."""
    found = [mark for mark in marks if mark != " " and mark in head[0]]
    if len(found) != 1 or len(head) < 2 or head[0].startswith("#"):
        return None
    names = _split(head[0], found[0])
    if time is not None and not matches(time, names):
        return None
    if '"' in joined:
        is_even = set(map(len, records(head, found[0], strict=False))) == {len(names)}
    else:
        is_even = joined.count(found[0]) == len(head) * (len(names) - 1)
    is_plain = is_even and count_words(filterfalse(is_missing, names)) == len(names)
    is_plain = is_plain and any(map(is_number, _split(head[1], found[0])))
    return Header(names, 1, found[0]) if is_plain else None


def records(lines: Iterable[str], delimiter: str, strict: bool) -> Any:
    """A ``csv.reader`` of the lines."""
    # Without the spaces at a line's end, a quote there closes its cell and aligned columns gain no cell.
    trimmed = (line.rstrip(" ") + "\n" for line in lines)
    return csv.reader(trimmed, delimiter=delimiter, skipinitialspace=True, strict=strict)


def _split(line: str, delimiter: str) -> list[str]:
    """One line's cells. A header may be a comment, as NumPy writes it."""
    bare = line.lstrip("#")[: csv.field_size_limit() - 1]
    return [cell.strip() for cell in next(records([bare], delimiter, False))]


def _header_line(rows: dict[int, list[str]], head: list[str], time: str | None) -> int:
    """The line that names the time and has the most words: a title or a row of settings has fewer."""
    words = [count_words(filterfalse(is_missing, cells)) for cells in rows.values()]

    def rank(item: tuple[int, int, int]) -> tuple[bool, bool, int, bool]:
        line, count, following = item
        named = _names_time(rows[line], time)
        plain = count > 0 and not head[line - 1].startswith("#")
        return named, plain, count, not named and following < count

    return max(zip(rows, words, [*words[1:], 0], strict=True), key=rank)[0]


def _names_time(cells: list[str], time: str | None) -> bool:
    return time is not None and count_words(cells) > 0 and bool(matches(time, cells))
