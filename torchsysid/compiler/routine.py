"""A routine is a graph with a place in memory for each variable.

Every routine has the arguments ``(w, c, at)``: a workspace whose entries are lanes, an array of constants
that all lanes share, and an offset into the workspace that the caller chooses.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from torchsysid.compiler.graph import Node, ordered, rewrite, sources


class Place(NamedTuple):
    """Entry k of an array lies at ``offset + k + stride * d`` in pass d of a loop, plus ``at`` if ``moves``."""

    offset: int
    stride: int = 0
    moves: bool = False
    shared: bool = False  # in ``c`` rather than in ``w``


class Block(NamedTuple):
    """Stores ``(array, entry, value)``, made ``passes`` times. It must not read what it has stored."""

    stores: Sequence[tuple[str, int, Node]]
    passes: int = 1


class Routine(NamedTuple):
    """Blocks that run in order. A later one may read what an earlier one stored."""

    blocks: Sequence[Block]
    places: Mapping[str, Place]


class Store(NamedTuple):
    """One store, among the nodes of a schedule."""

    array: str
    entry: int
    value: Node


def stores(array: str, values: Sequence[Node], start: int = 0) -> list[tuple[str, int, Node]]:
    """The stores that put ``values`` into consecutive entries."""
    return [(array, start + k, value) for k, value in enumerate(values)]


def schedule(
    routine: Routine, rule: Callable[[Node], Node] | None = None
) -> Iterator[tuple[list[Node], int, list[Node | Store]]]:
    """For each block: what is computed once before its loop, the passes, and the body of the loop."""
    seen: set[Node] = set()
    for block in routine.blocks:
        values = [value for _, _, value in block.stores]
        values = rewrite(values, rule) if rule else values
        if not block.passes or not values:
            continue
        before: list[Node] = []
        inside = seen
        if block.passes > 1:
            varying = {name for name, place in routine.places.items() if place.stride}
            before = ordered((node for node, names in sources(values).items() if not names & varying), seen)
            inside = set(seen)
        body: list[Node | Store] = []
        for (array, entry, _), value in zip(block.stores, values, strict=True):
            body += [*ordered([value], inside), Store(array, entry, value)]
        if block.passes == 1:  # a later loop must read its own pass of these arrays
            varying = {name for name, place in routine.places.items() if place.stride}
            seen -= {node for node, names in sources(values).items() if names & varying}
        yield before, block.passes, body
