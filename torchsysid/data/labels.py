"""The labels of experiments, as a file spells them."""

from __future__ import annotations

import unicodedata
import warnings

import numpy as np

from torchsysid.data.cells import Locate, factorized, loose
from torchsysid.data.marks import readings


def as_labels(cells: np.ndarray, locate: Locate) -> np.ndarray:
    """Numbers if they all are, unless that would merge two, such as 1.1 and 1.10. Otherwise trimmed text."""
    codes, unique = factorized(cells)
    first: dict[str, str] = {}  # an accent has two encodings, which look alike
    text = [first.setdefault(unicodedata.normalize("NFC", cell), cell) for cell in map(str.strip, unique)]
    values = readings(text, ".").get(".")
    if values is not None and not np.isnan(values).any() and len(set(values.tolist())) == len(first):
        return values[codes]
    _warn_of_slip(text, codes, locate)
    return cells if text == list(unique) else np.array(text, dtype=object)[codes]


def _warn_of_slip(text: list[str], codes: np.ndarray, locate: Locate) -> None:
    """Labels such as "Aa" and "AA" may well differ. One that a single row has is more likely a slip."""
    seen: dict[str, int] = {}
    for k, label in enumerate(text):
        other = seen.setdefault(loose(label).rstrip("."), k)
        if text[other] == label:
            continue
        for rare, usual in (k, other), (other, k):
            if len(rows := np.flatnonzero(codes == rare)) == 1:
                warnings.warn(
                    f"{locate(rows[0])}: only this row has the label {text[rare]!r}, so it is an experiment of "
                    f"its own. If it belongs to {text[usual]!r}, spell it so",
                    stacklevel=4,
                )
                return
