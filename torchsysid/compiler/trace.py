"""What a traced function does along each of its paths, and the one graph that joins them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from torchsysid.compiler.errors import Unsupported
from torchsysid.compiler.graph import TRUE, Node, select, truth, var
from torchsysid.compiler.lowering import Lowering
from torchsysid.compiler.tape import Entry
from torchsysid.compiler.tensorwise import Nodes, broadcast


class Lowered(NamedTuple):
    """A function's outputs as arrays of nodes, whether they are valid, and how much noise they read."""

    outputs: list[Nodes]
    valid: Node
    draws: Counter[str]


class Path(NamedTuple):
    """A run that took the false side at each guard after its forced ones, and the runs that did not."""

    tape: tuple[Entry, ...]
    constants: tuple[int, ...]  # where its constants stand among those of the whole trace
    rejects: bool
    forks: tuple[Path, ...]  # one for each of its last guards


@dataclass(eq=False)
class Trace:
    """What a function does. Two traces with equal ``structure`` differ only in their ``constants``."""

    structure: Path
    constants: list[float]
    shapes: list[torch.Size]
    #: With ``capture``: the first step at which autograd would part from the graph's derivative.
    cut: Unsupported | None = None

    def same_as(self, other: Trace) -> bool:
        """Whether both do the same, with the same constants."""
        return self is other or (
            self.structure == other.structure
            and np.array_equal(self.constants, other.constants, equal_nan=True)
        )

    def lower(self, array: str) -> Lowered:
        """The graph. It reads the constants from ``array``, and each input from the array of its name."""
        return self.lower_with(lambda path: Lowering(path.tape, [var(array, k) for k in path.constants]))

    def lower_with(self, lowering: Callable[[Path], Lowering]) -> Lowered:
        """The graph, with each path lowered by the caller."""
        lowered = _lower(self.structure, lowering)
        assert lowered is not None
        return lowered


@dataclass(frozen=True)
class Form:
    """A trace as the key of its code. Traces that differ only in their constants have equal forms."""

    structure: Path
    trace: Trace = field(compare=False)

    @classmethod
    def of(cls, trace: Trace) -> Form:
        return cls(trace.structure, trace)


def _lower(path: Path, lowering: Callable[[Path], Lowering]) -> Lowered | None:
    """The graph of a path and its forks, or None if all of them reject."""
    run = lowering(path)
    valid = truth(run.marks["valid"][0].item()) if run.marks["valid"] else TRUE
    result = None if path.rejects else Lowered(run.marks["output"], valid, run.draws)
    for guard, fork in zip(reversed(run.marks["guard"]), reversed(path.forks), strict=False):
        result = _merge(truth(guard.item()), _lower(fork, lowering), result)
    return result


def _merge(condition: Node, yes: Lowered | None, no: Lowered | None) -> Lowered | None:
    if no is None:
        return None if yes is None else yes._replace(valid=yes.valid & condition)
    if yes is None:
        return no._replace(valid=no.valid & ~condition)
    pairs = zip(yes.outputs, no.outputs, strict=True)
    outputs = [broadcast(partial(select, condition), a.reshape(b.shape), b) for a, b in pairs]
    valid = yes.valid if yes.valid is no.valid else (condition & yes.valid) | (~condition & no.valid)
    return Lowered(outputs, valid, yes.draws | no.draws)
