"""Reading files"""

from __future__ import annotations

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import torchsysid as sysid
from benchmarks.harness import Row, side_by_side

DAY_FIRST = "%d.%m.%Y %H:%M"
#: What a file holds -> the options of ``to_csv`` that write it, and those with which pandas reads it.
FILES = {
    "numbers": ({}, {}),
    "semicolons and decimal commas": ({"sep": ";", "decimal": ","}, {"sep": ";", "decimal": ","}),
    "quoted labels": ({}, {}),
    "ISO dates": ({}, {"parse_dates": ["t"], "date_format": "ISO8601"}),
    "day-first dates": ({"date_format": DAY_FIRST}, {"parse_dates": ["t"], "date_format": DAY_FIRST}),
}


def table(kind: str, rows: int) -> pd.DataFrame:
    frame = pd.DataFrame(np.random.default_rng(0).random((rows, 3)), columns=list("uxy"))
    if "labels" in kind:
        frame["experiment"] = [f"site {row * 10 // rows}, north" for row in range(rows)]
    dated = "dates" in kind
    return frame.assign(t=pd.date_range("2020", periods=rows, freq="min") if dated else np.arange(rows) / 8)


def reading(kind: str, rows: int) -> Row:
    written, told = FILES[kind]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "table.csv"
        table(kind, rows).to_csv(path, index=False, float_format="%.9g", **written)
        ours, theirs = lambda: sysid.read_csv(path).column("y"), lambda: pd.read_csv(path, **told)["y"]
        np.testing.assert_allclose(ours(), theirs(), rtol=1e-15)
        seconds = side_by_side(ours, theirs, seconds=0.5)
    return Row(f"`read_csv`: {rows:,} rows, {kind}", "pandas, told the format", *seconds, 2)


def run() -> list[Row]:
    return [reading(kind, rows) for rows in (100, 10**6) for kind in FILES] + [reading("numbers", 10**4)]
