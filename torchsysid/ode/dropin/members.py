"""Prove that a function treats the members of a batch apart and alike, and get the graph of one member.

The tape of the call on the whole batch is run on *codes*. A code is a node and the member whose variables
that node reads, or no member. An operation that mixes two members, or does one thing for one member and
another for the next, ends the attempt. Nothing is inferred from values, so a success holds for all inputs.

A number from outside the state stays a *reference*, a negative code, until it enters arithmetic. There it
becomes a variable that all members share, or, if each member meets another one, a variable of their own.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np

from torchsysid.compiler.errors import TooLarge
from torchsysid.compiler.graph import ZERO, Node, var

Codes = np.ndarray

#: Scalar operations that one attempt may lower, where a product and its sum count as one.
MAX_WORK = 9_000


class Coupled(Exception):
    """The function does not split into the members that were tried."""


@dataclass(frozen=True)
class Division:
    """A way to cut the parts of a state into ``count`` members, along their leading or trailing axes."""

    shapes: tuple[tuple[int, ...], ...]
    count: int
    leading: bool

    def slots(self, part: int) -> np.ndarray:
        """``[count, entries]``: where each member's entries lie in the flattened part."""
        flat = np.arange(math.prod(self.shapes[part]))
        return flat.reshape(self.count, -1) if self.leading else flat.reshape(-1, self.count).T

    def order(self) -> np.ndarray | None:
        """The same for all the parts, flattened one after the other. None if it is 0, 1, 2, ..."""
        starts = accumulate(map(math.prod, self.shapes), initial=0)
        order = np.hstack(
            [self.slots(k) + start for k, start in zip(range(len(self.shapes)), starts, strict=False)]
        )
        return None if (order.ravel() == np.arange(order.size)).all() else order

    def guess(self, shape: Sequence[int]) -> np.ndarray:
        """For each entry of an array, the member that its axes suggest, from 1. All 0 if none does."""
        spans = [(i, j) for i in range(len(shape)) for j in range(i + 1, len(shape) + 1)]
        for i, j in spans if self.leading else reversed(spans):
            if math.prod(shape[i:j]) == self.count:
                return 1 + np.arange(math.prod(shape)) // math.prod(shape[j:]) % self.count
        return np.zeros(math.prod(shape), dtype=np.int64)


def divisions(shapes: tuple[tuple[int, ...], ...]) -> Iterator[Division]:
    """The divisions worth trying, those with the most members first. The last has one member."""
    found = set()
    for leading in (True, False):
        products = [set(accumulate(s if leading else s[::-1], int.__mul__)) for s in shapes]
        found |= {(count, leading) for count in set.intersection(*products) if count > 1}
    for count, leading in sorted(found, reverse=True):
        if leading or any(math.prod(shape) != count for shape in shapes):
            yield Division(shapes, count, leading)
    yield Division(shapes, 1, True)


class Codebook:
    """The nodes and the members' own variables of one attempt, over all the paths of a trace.

    Args:
        constants: how many references, the first, are the array ``c``. The others are the array ``g``.
        first_own: where the members' own variables start in the array ``p``.
        guessing: take an axis as long as the batch for the batch, before any state has met it.
    """

    def __init__(self, division: Division, constants: int, first_own: int, guessing: bool) -> None:
        self.division, self.constants = division, constants
        self.first_own, self.guessing = first_own, guessing
        self.base = division.count + 1  # a code is the node's number times this, plus the member from 1
        self._table: list[Node] = [ZERO]
        self._numbers = {ZERO: 0}
        self._own: dict[bytes, int] = {}
        self._work = 0

    def own(self) -> np.ndarray:
        """``[members, own variables]``: the reference behind each."""
        columns = np.frombuffer(b"".join(self._own), dtype=np.int64)
        return np.ascontiguousarray(columns.reshape(-1, self.division.count).T)

    def spend(self, work: int) -> None:
        self._work += work
        if self._work > MAX_WORK:
            raise TooLarge(f"a model of more than {MAX_WORK:,} scalar operations")

    def encode(self, nodes: Any) -> Codes:
        """The codes of nodes, with no member."""
        return np.vectorize(self._number, otypes=[np.int64])(np.asarray(nodes, dtype=object)) * self.base

    def decode(self, codes: Codes) -> np.ndarray:
        """The nodes of codes. References become shared variables."""
        return np.vectorize(self._node, otypes=[object])(codes)

    def owners(self, rows: Codes) -> np.ndarray:
        """The member of each row, or 0 for none."""
        members = np.where(rows < 0, 0, rows % self.base)
        highest = members.max(axis=1, initial=0)
        if ((members != 0) & (members != highest[:, None])).any():
            raise Coupled
        return highest  # type: ignore[no-any-return]

    def distinct(
        self, rows: Codes, shape: Sequence[int], owners: np.ndarray
    ) -> tuple[Codes, np.ndarray, np.ndarray]:
        """The rows that must be computed, which of them stands for each row, and the member of each row.

        ``shape`` is that of the axes that the rows run along.
        """
        guess = self.guessing and not owners.any()
        groups = self.division.guess(shape) if guess else owners
        order = np.argsort(groups, kind="stable")
        shared, order = np.split(order, [np.count_nonzero(groups == 0)])
        index = np.empty(len(rows), dtype=np.int64)
        kept, index[shared] = np.unique(rows[shared], axis=0, return_inverse=True)
        counts = np.bincount(groups, minlength=self.base)[1:]
        if (counts != counts[0]).any():  # some members have rows here that others lack
            rest, inverse = np.unique(self._nameless(rows[order]), axis=0, return_inverse=True)
            index[order] = len(kept) + inverse
            return np.concatenate([kept, rest]), index, owners
        order = order.reshape(self.division.count, counts[0])
        first, personal = self._alike(rows[order])
        index[order] = len(kept) + np.arange(counts[0])
        if guess:
            owners = np.zeros_like(owners)
            owners[order] = groups[order] * personal
        return np.concatenate([kept, first]), index, owners

    def _alike(self, grid: Codes) -> tuple[Codes, np.ndarray]:
        """The rows that all members of ``[members, rows, columns]`` have, and which read an own variable."""
        grid = self._nameless(grid)
        first, varying = grid[0].copy(), (grid != grid[0]).any(axis=0)
        if (grid[:, varying] >= 0).any():
            raise Coupled
        self.spend(int(varying.sum()))
        for row, column in np.argwhere(varying):
            number = self._own.setdefault((-1 - grid[:, row, column]).tobytes(), len(self._own))
            first[row, column] = self._number(var("p", self.first_own + number)) * self.base
        return first, varying.any(axis=1)

    def _nameless(self, codes: Codes) -> Codes:
        return np.where(codes < 0, codes, codes - codes % self.base)

    def _number(self, node: Node) -> int:
        if node not in self._numbers:
            self._numbers[node] = len(self._table)
            self._table.append(node)
        return self._numbers[node]

    def _node(self, code: int) -> Node:
        if code >= 0:
            return self._table[code // self.base]
        reference = -1 - int(code)
        return var("c", reference) if reference < self.constants else var("g", reference - self.constants)
