"""Resume a fit by running it again from its seed, with what it had already computed read from a journal."""

from __future__ import annotations

import hashlib
import json
import os
import time
import zlib
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from torchsysid.core.box import Box, assign
from torchsysid.estimation.problem import Problem
from torchsysid.estimation.storage import archive, tables
from torchsysid.estimation.uncertainty.fitted import Fitted

T = TypeVar("T")
#: The least seconds between two writes, and the largest share of the time that writing may take.
INTERVAL, SHARE = 0.5, 0.05
PROBES = 4
#: Beyond this size a journal keeps no more evaluations, until a finished step has replaced those that it has.
MOST_BYTES = 2**29


def checksum(*parts: Any) -> int:
    """Of tensors, arrays and plain values."""
    total = 0
    for part in parts:
        array = part.numpy(force=True) if isinstance(part, Tensor) else part
        total = zlib.crc32(array.tobytes() if isinstance(array, np.ndarray) else repr(array).encode(), total)
    return total


class Journal:
    """The outcomes of a fit's steps, in order. A finished step replaces those that it was made of.

    Attributes:
        head: what identifies the fit, with its ``seed`` and its ``start``.
        entries: ``[depth, key, outcome, bytes so far]`` for each step. The outcome may be ``None``.
    """

    def __init__(self, path: archive.PathLike, head: dict[str, Any], entries: list[list[Any]]) -> None:
        self.path, self.head, self.entries = path, head, entries
        self._next = self._depth = 0
        self._due = 0.0

    @property
    def replaying(self) -> bool:
        return self._next < len(self.entries)

    def step(self, key: int, compute: Callable[[], T]) -> T:
        """The recorded outcome if ``key``, a checksum of the inputs, matches. Else ``compute()``."""
        position = self._next
        if self.replaying and self.entries[position][0] <= self._depth:
            if self.entries[position][:2] == [self._depth, key]:
                self._next += 1
                recorded = self.entries[position][2]
                return compute() if recorded is None else recorded
            del self.entries[position:]  # the fit has left the recorded path, as under another budget
        self._depth += 1
        try:
            outcome = compute()
        finally:
            self._depth -= 1
        size = sum(part.nbytes for part in outcome) if isinstance(outcome, tuple) else 0
        total = size + (self.entries[position - 1][3] if position else 0)
        self.entries[position:] = [
            [self._depth, key, None if size and total > MOST_BYTES else outcome, total]
        ]
        self._next = position + 1
        if time.monotonic() >= self._due:
            self.write()
        return outcome

    def write(self) -> None:
        start = time.monotonic()
        archive.write(self.path, "checkpoint", {"head": self.head, "entries": self.entries})
        self._due = start + max(INTERVAL, (time.monotonic() - start) / SHARE)


def open_journal(
    path: archive.PathLike, problem: Problem, settings: dict[str, Any], seed: int, seed_given: bool
) -> Journal:
    """The journal at ``path``, or a new one. The model gets back the values at which that fit began."""
    free = problem.free
    saved = archive.read(path, "checkpoint") if os.path.exists(path) else None
    fitted = Fitted.of(problem, free.values(), {}, sign=False)
    box, start = fitted.box, fitted.theta
    identity = {
        "parameters or bounds": checksum(free.names, box.lower, box.upper, box.log),
        "per_experiment labels or their order": _digest(tables.slots(problem.model)),
        "data": _digest(tables.packed(fitted)),
        "options": _digest(settings | fitted.options),
    }
    if saved is None:
        head = {"identity": identity, "seed": seed, "start": start, "losses": _losses(problem, start)}
        journal = Journal(path, head, [])
        journal.write()  # so that a path that cannot be written fails now
        return journal

    head = saved["head"]
    differing = [name for name, value in identity.items() if head["identity"][name] != value]
    differing += ["seed"] * (seed_given and seed != head["seed"])
    if not differing:
        start = head["start"].to(free.device)
        losses = _losses(problem, start)
        # Another release or machine may differ by the solver's error.
        slack = 100 * problem.objective().settings.rtol if fitted.is_ode else 1e-6
        # A model that draws from a generator of its own never gives the same losses twice.
        if not _close(losses, head["losses"], slack) and _close(losses, _losses(problem, start), 1e-9):
            differing = ["equations or constants"]
    if differing:
        raise ValueError(
            f"the checkpoint {path} is of another fit, which differs in its {', '.join(differing)}. "
            "Delete it or give another path"
        )
    assign(free.tensors, start)
    return Journal(path, head, saved["entries"])


def _losses(problem: Problem, start: Tensor) -> Tensor:
    """At the start, and at fixed points of the box."""
    box = problem.free.box()
    unit = torch.from_numpy(np.random.default_rng(0).uniform(0.2, 0.8, (PROBES, len(start)))).to(start.device)
    theta = torch.cat([start[None], Box.around(start, box.lower, box.upper, box.log).from_unit(unit)])
    return problem.losses(theta, seeds=torch.arange(len(theta))).cpu()


def _close(first: Tensor, second: Tensor, rtol: float) -> bool:
    return torch.allclose(first, second, rtol=rtol, atol=0)


def _digest(values: dict[str, Any]) -> str:
    def plain(value: Any) -> Any:
        return hashlib.sha256(value.tobytes()).hexdigest() if isinstance(value, np.ndarray) else repr(value)

    return hashlib.sha256(json.dumps(values, default=plain, sort_keys=True).encode()).hexdigest()
