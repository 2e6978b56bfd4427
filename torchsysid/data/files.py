"""Reading a CSV file as people and spreadsheets save it."""

from __future__ import annotations

import codecs
import contextlib
import io
import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from itertools import islice
from operator import itemgetter
from pathlib import Path
from typing import IO, Any

import numpy as np

from torchsysid.data.bulk import Sample, read_like
from torchsysid.data.cells import matches
from torchsysid.data.header import BELOW, HEAD_LINES, find_header
from torchsysid.data.labels import as_labels
from torchsysid.data.marks import convert
from torchsysid.data.rows import data_rows
from torchsysid.data.sheet import Sheet
from torchsysid.data.table import Data

MAX_BYTES = 256 * 2**20
#: Beyond this size, the first rows stand for the file, and pandas reads the rest like them.
BULK_BYTES = 2**15
_ENCODINGS = ["utf-8", "windows-1252"]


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
    file, source, size = _opened(path)
    if size > MAX_BYTES:
        raise ValueError(
            f"{file} is larger than {MAX_BYTES >> 20} MB, the limit of read_csv. Load the columns that the "
            "model needs with pandas, and pass the DataFrame to sysid.Data"
        )
    label = experiment or "experiment"
    reader = _Reader(file, time, label, date_format, delimiter, decimal, header_line, encoding)
    sheet = (reader.in_bulk(source) if size > BULK_BYTES else None) or reader.row_by_row(source)
    for i in matches(label, sheet.names):
        sheet.values[i] = as_labels(sheet.values[i], partial(sheet.locate, i))
    return Data(sheet, time=time, experiment=experiment, sd=sd, date_format=date_format)


def _opened(path: str | os.PathLike[str] | IO[Any]) -> tuple[str, Path | bytes | str, int]:
    """The file's name, its path or its content, and its size."""
    if isinstance(path, str | os.PathLike):
        path = Path(path).expanduser()
        return path.name, path, path.stat().st_size
    content = path.read(MAX_BYTES + 1)
    return "the file", content, len(content)


@dataclass(frozen=True)
class _Reader:
    """The options of ``read_csv`` that shape the sheet."""

    file: str
    time: str | None
    label: str
    date_format: str | None
    delimiter: str | None
    decimal: str | None
    header_line: int | None
    encoding: str | None

    def row_by_row(self, source: Path | bytes | str) -> Sheet:
        """Any file, with an error that names the line of what is wrong in it."""
        text, _ = self._decoded(source.read_bytes() if isinstance(source, Path) else source)
        return self._sample(_lines(text)).sheet

    def in_bulk(self, source: Path | bytes | str) -> Sheet | None:
        """The same sheet many times sooner, or None unless the file goes on as it begins."""
        with contextlib.suppress(ValueError):  # what is wrong shows row by row
            text, encoding = self._decoded(_head(source, max(HEAD_LINES, self.header_line or 0)))
            if "\r" in text.replace("\r\n", "\n"):  # pandas miscounts blank lines that end so
                return None
            content = source.encode() if isinstance(source, str) else source
            return read_like(
                self._sample(_lines(text), BELOW), content, encoding, iso_dates=not self.date_format
            )
        return None

    def _decoded(self, content: bytes | str) -> tuple[str, str]:
        """The text and its encoding."""
        text: Any = content or ""
        encoding: Any = "utf-8"
        if isinstance(text, bytes):
            from bs4 import UnicodeDammit

            found = UnicodeDammit(text, [self.encoding] if self.encoding else [], user_encodings=_ENCODINGS)
            text, encoding = found.unicode_markup, found.original_encoding
        if "\0" in text[:1000]:
            raise ValueError(
                f"{self.file} is not text. Save a spreadsheet as CSV, unpack an archive, or name the file's "
                "encoding with encoding=..."
            )
        return text.removeprefix("\ufeff"), encoding

    def _sample(self, lines: list[str], most: int | None = None) -> Sample:
        """The table in ``most`` lines below its header, or in all."""
        header = find_header(lines, self.file, self.time, self.delimiter, self.header_line)
        body = lines[header.line : None if most is None else header.line + most]
        rows, numbers = data_rows(body, self.file, header, timed=self.time is not None)
        names = [header.names[i] for i in header.named]
        cells = [list(map(itemgetter(i), rows)) for i in header.named]
        sheet = Sheet(names, cells, np.array(numbers), self.file)
        times = matches(self.time, names) if self.time else []
        as_text = matches(self.label, names) + (times if self.date_format else [])
        mark = convert(
            sheet, [i for i in range(len(names)) if i not in as_text], header.delimiter, self.decimal
        )
        sheet.values[:] = [np.array(v, dtype=object) if isinstance(v, list) else v for v in sheet.values]
        return Sample(sheet, lines, header, mark, times)


def _head(source: Path | bytes | str, lines: int) -> bytes | str:
    if isinstance(source, str):
        return source[: len(source) - len(source.split("\n", lines)[-1])]
    with source.open("rb") if isinstance(source, Path) else io.BytesIO(source) as file:
        return b"".join(islice(file, lines))


def _lines(text: str) -> list[str]:
    """Without their ends. ``splitlines`` would also break at characters that a cell may hold."""
    unified = text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text
    return unified.removesuffix("\n").split("\n")
