"""Names and numbers as people write them."""

from __future__ import annotations

import contextlib
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd

Locate = Callable[[int], str]
"""Says where a row of one column is, such as "column 'y', line 7 of run.csv", for an error message."""

MISSING = frozenset(["", *"na n/a n.a. #n/a #nv <na> nan null none . - -- \u2013 \u2014".split()])
_WORD = re.compile(r"\s*[-+.,\u2212]*[^-+.,\u2212\d\s]")


def _number_pattern(decimal: str, other: str) -> re.Pattern[str]:
    grouped = rf"[1-9]\d{{0,2}}(?:[{other}'\u2019 \xa0\u2009\u202f]\d{{3}})+"
    digits = rf"(?:{grouped}|\d+)(?:[{decimal}]\d*)?|[{decimal}]\d+"
    return re.compile(rf"[-+\u2212]?(?:{digits})(?:[eEdD][-+\u2212]?\d+)?", re.ASCII)


_PATTERNS = {".": _number_pattern(".", ","), ",": _number_pattern(",", ".")}
_PLAIN = {
    decimal: str.maketrans(
        dict.fromkeys(".,'\u2019 \xa0\u2009\u202f", "") | {decimal: ".", "\u2212": "-", "d": "e", "D": "e"}
    )
    for decimal in ".,"
}


@lru_cache(maxsize=4096)
def loose(name: str) -> str:
    """A name without its letter case, spaces and underscores."""
    return re.sub(r"[\s_\u200b\ufeff]+", "", unicodedata.normalize("NFKC", name)).casefold()


def matches(name: str, names: Sequence[str]) -> list[int]:
    """The positions of ``name`` in ``names``: the exact ones, or else those that differ only loosely."""
    if name in names:
        return [i for i, other in enumerate(names) if other == name]
    trimmed = [i for i, other in enumerate(names) if other.strip() == name]
    return trimmed or [i for i, other in enumerate(names) if loose(other) == loose(name)]


def unused_name(names: Iterable[str]) -> str:
    """A name for a column of our own, which is none of these."""
    return "t" + "_" * max(map(len, names), default=0)


def changes(values: np.ndarray) -> np.ndarray:
    """Which entries differ from the one before. The first one does."""
    return np.concatenate([np.ones(min(len(values), 1), dtype=bool), values[1:] != values[:-1]])


def factorized(labels: Any) -> tuple[np.ndarray, Any]:
    """``pandas.factorize``, which here looks only at the first of a run of equal labels."""
    try:
        starts = np.flatnonzero(changes(labels))
    except TypeError:  # pandas' NA is neither equal nor unequal
        starts = np.arange(len(labels))
    codes, unique = pd.factorize(labels[starts])
    return np.repeat(codes, np.diff(starts, append=len(labels))), unique


def is_missing(cell: Any) -> bool:
    """Whether a cell is empty or holds one of the usual marks for a missing value."""
    return cell.strip().lower() in MISSING if isinstance(cell, str) else pd.isna(cell) is True


def number(cell: Any, decimal: str = ".") -> float | None:
    """A cell's value, NaN if it is missing, and None if it is no number with this decimal mark."""
    if isinstance(cell, str):
        text = cell.strip()
        if _PATTERNS[decimal].fullmatch(text):
            return float(text.translate(_PLAIN[decimal]))
        return np.nan if is_missing(text) else None
    with contextlib.suppress(TypeError, ValueError):
        return np.nan if is_missing(cell) else float(cell)
    return None


def numbers(values: Any, locate: Locate) -> np.ndarray:
    """A column as a new float64 array with NaN for missing cells. Text and infinities raise."""
    if values.dtype.kind in "biuf":
        result = np.array(values, dtype=np.float64)
    else:
        result = np.empty(len(values))
        for row, cell in enumerate(np.asarray(values, dtype=object)):
            # Outside a file, nothing tells whether the comma of "1,234" marks decimals or thousands.
            value = None if isinstance(cell, str) and "," in cell else number(cell)
            if value is None:
                raise ValueError(not_a_number(locate(row), cell))
            result[row] = value
    infinite = np.isinf(result)
    if infinite.any():
        row = int(infinite.argmax())
        raise ValueError(not_a_number(locate(row), float(result[row])))
    return result


def not_a_number(place: str, cell: Any) -> str:
    """The error message for a cell that should be a number."""
    advice = "Correct the cell, or leave it empty if the value is missing"
    if isinstance(cell, str) and number(cell, ",") is not None:
        advice = "If its comma is a decimal mark, read the file with sysid.read_csv(path, decimal=',')"
    return f"{place}: expected a finite number, but found {cell!r}. {advice}"


def is_number(cell: str) -> bool:
    """With either decimal mark."""
    return not is_missing(cell) and (number(cell, ".") is not None or number(cell, ",") is not None)


def count_words(cells: Iterable[str]) -> int:
    """How many cells are neither empty, nor numbers, nor dates."""
    return sum(map(bool, map(_WORD.match, cells)))
