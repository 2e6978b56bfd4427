"""A progress bar that appears only on long work."""

from __future__ import annotations

import sys
import time
from typing import Any

#: Seconds before a bar that nobody asked for appears.
DELAY = 1.0


class Bar:
    """A context. With ``wanted=None`` the bar shows only on a terminal, once the work has taken a while."""

    def __init__(self, wanted: bool | None, title: str, unit: str, total: int | None = None) -> None:
        if not isinstance(wanted, bool | None):
            raise TypeError(f"progress must be True, False or None, not {wanted!r}")
        self._shown = (sys.stderr is not None and sys.stderr.isatty()) if wanted is None else wanted
        self._due = time.monotonic() + (0 if wanted else DELAY)
        self._options = {"desc": title, "unit": f" {unit}", "total": total, "leave": bool(wanted)}
        self._bar: Any = None

    def __enter__(self) -> Bar:
        return self

    def __exit__(self, *error: object) -> None:
        if self._bar is not None:
            self._bar.close()

    def show(self, done: int, note: str = "") -> None:
        if not self._shown or time.monotonic() < self._due:
            return
        if self._bar is None:
            from tqdm import tqdm

            self._bar = tqdm(initial=done, miniters=0, **self._options)
        self._bar.set_postfix_str(note, refresh=False)
        self._bar.update(done - self._bar.n)
