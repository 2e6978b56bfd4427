"""The quick way through a file that holds nothing below its header but full rows of plain numbers."""

from __future__ import annotations

import io
from collections.abc import Container
from typing import Any

import numpy as np
import pandas as pd
from numpy.lib import NumpyVersion

from torchsysid.data.layout import Header

_MISSING = ["", "NA", "NaN", "nan"]
_PLAIN = b"0123456789.+-eE\nNAna"
#: Before version 3.1, pandas' default parser could miss a number's last bit.
_EXACT: dict[str, Any] = {"float_precision": "round_trip"} if NumpyVersion(pd.__version__) < "3.1.0" else {}


def clean_columns(body: str, header: Header, as_text: Container[int]) -> list[np.ndarray] | None:
    """The columns, with a row for each line, or None if anything in ``body`` needs a closer look."""
    raw, width = body.encode(errors="replace"), len(header.names)
    raw = (raw.replace(b"\r\n", b"\n") if b"\r" in raw else raw).rstrip(b"\n") + b"\n"
    if raw.translate(None, _PLAIN + header.delimiter.encode()):
        return None
    codes = np.frombuffer(raw, np.uint8)
    ends = np.flatnonzero((codes == ord(header.delimiter)) | (codes == ord("\n")))
    line_ends = np.flatnonzero(codes[ends] == ord("\n"))
    if raw.startswith(b"\n") or not np.array_equal(line_ends, np.arange(width - 1, len(ends), width)):
        return None
    frame = pd.read_csv(
        io.BytesIO(raw),
        sep=header.delimiter,
        header=None,
        dtype={i: object for i in range(width) if i in as_text} or None,
        na_values=_MISSING,
        keep_default_na=False,
        skip_blank_lines=False,
        low_memory=False,
        **_EXACT,
    )
    columns = [column.to_numpy() for _, column in frame.items()]
    numeric = [column for i, column in enumerate(columns) if i not in as_text]
    if not numeric or any(column.dtype.kind not in "if" for column in numeric):
        return None
    if any(pd.isna(column).any() for i, column in enumerate(columns) if i in as_text):
        return None
    if np.logical_and.reduce([np.isnan(column) for column in numeric]).any():
        return None
    return columns
