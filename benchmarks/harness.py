"""What every benchmark shares: the row it reports, and fair ways to time a call."""

from __future__ import annotations

import contextlib
import math
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")
ROOT = Path(__file__).resolve().parents[1]


@dataclass(frozen=True)
class Row:
    """One comparison, in seconds or in ``unit``. A figure with no peer has ``peer=""`` and ``theirs=None``.

    ``target`` is the ratio that the project promises. ``note`` has the accuracies and the first call's time.
    """

    work: str
    peer: str
    ours: float
    theirs: float | None = None
    target: float | None = None
    note: str = ""
    unit: str = ""

    def shown(self, value: float | None) -> str:
        return "" if value is None else f"{value:,.0f} {self.unit}" if self.unit else duration(value)

    @property
    def ratio(self) -> float | None:
        return None if self.theirs is None else self.theirs / self.ours

    @property
    def missed(self) -> bool:
        return self.ratio is not None and self.target is not None and self.ratio < self.target


def timed(call: Callable[[], T]) -> tuple[float, T]:
    """The seconds of one call, and what it returned."""
    start = time.perf_counter()
    value = call()
    return time.perf_counter() - start, value


def side_by_side(*calls: Callable[[], object], seconds: float = 1.0, rounds: int = 3) -> list[float]:
    """Each call's median time, after one call to warm it up.

    The calls take turns, for about ``seconds`` in all and at least once a round, so that a change in the
    machine's load falls on all of them.
    """
    for call in calls:
        call()
    samples: list[list[float]] = [[] for _ in calls]
    for _ in range(rounds):
        for call, times in zip(calls, samples, strict=True):
            end = time.perf_counter() + seconds / rounds / len(calls)
            times.append(timed(call)[0])
            while time.perf_counter() < end:
                times.append(timed(call)[0])
    return [statistics.median(times) for times in samples]


def warm(call: Callable[[], object], seconds: float = 0.5) -> float:
    """One call's median time, after one call to warm it up."""
    return side_by_side(call, seconds=seconds)[0]


def fresh_process(code: str, **environment: str) -> tuple[float, str]:
    """The seconds that a new Python process takes to run ``code``, and what it printed."""
    command, variables = [sys.executable, "-c", code], os.environ | environment
    return timed(lambda: subprocess.check_output(command, cwd=ROOT, env=variables, text=True))


def peak_megabytes() -> float:
    """The most resident memory that this process has had."""
    return (
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
    )


@contextlib.contextmanager
def empty_cache() -> Iterator[str]:
    """A new folder as the disk cache, so that a first call compiles all that this process has not."""
    before = os.environ.get("TORCHSYSID_CACHE", "")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TORCHSYSID_CACHE"] = folder
        try:
            yield folder
        finally:
            os.environ["TORCHSYSID_CACHE"] = before


def relative_error(values: Any, truth: Any) -> float:
    """The median over the candidates. One that failed counts as infinitely wrong."""
    errors = np.abs(np.asarray(values, dtype=np.float64) / np.asarray(truth) - 1)
    return float(np.median(np.nan_to_num(errors, nan=np.inf)))


def loosest(error_at: Callable[[float], float], ours: float) -> float:
    """The loosest tolerance, in half decades, at which a peer's error is at most twice ours."""
    ladder = [10 ** (-k / 2) for k in range(6, 25)]
    return next((tolerance for tolerance in ladder if error_at(tolerance) <= 2 * ours), ladder[-1])


def accuracies(ours: float, theirs: float, first: float) -> str:
    """The usual note."""
    return f"relative error {ours:.0e} against {theirs:.0e}; our first call {duration(first)}"


def duration(seconds: float) -> str:
    """Three digits and a unit, such as 12.3 ms."""
    if not math.isfinite(seconds):
        return "never"
    unit, size = next(((u, s) for u, s in (("s", 1), ("ms", 1e-3)) if seconds >= s), ("µs", 1e-6))
    return f"{float(f'{seconds / size:.3g}'):g} {unit}"


def table(rows: Iterable[Row]) -> str:
    """The rows in Markdown."""
    lines = ["| work | peer | torchsysid | theirs | ratio | target | notes |", "|---" * 7 + "|"]
    for row in rows:
        ratio = "" if row.ratio is None else f"{row.ratio:,.{int(row.ratio < 100) + int(row.ratio < 0.1)}f}x"
        target = "" if row.target is None else f"{row.target:g}x" + " **missed**" * row.missed
        cells = row.work, row.peer, row.shown(row.ours), row.shown(row.theirs), ratio, target, row.note
        lines.append("| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |")
    return "\n".join(lines)
