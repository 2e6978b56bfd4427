"""Cut the graph of a step into routines: one for the filter, one for the row, and stages for a particle."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

from torchsysid.compiler.draws import SAMPLED
from torchsysid.compiler.graph import CONDITIONS, Node, apply, blend, equal, indicator, ordered, rewrite, var
from torchsysid.compiler.routine import Block, Place, Routine
from torchsysid.compiler.trace import Lowered
from torchsysid.filtering.compiled import samplers

#: The numbers of the two routines that compute what all particles share. They are also levels of nodes.
FOR_FILTER, FOR_ROW = 0, 1
_PARTICLE = 2
_LEVELS = {"t": FOR_ROW, "y": FOR_ROW, "u": FOR_ROW}
_LEVELS |= dict.fromkeys(("x", "log_weight", "normal", "uniform", "draw"), _PARTICLE)

#: The pieces that a particle passes through, by the number that a row asks for (see ``plans_of``).
PLANS = (("start",), ("start", "weigh"), ("move",), ("move", "weigh"), ("guide", "weigh"), ("foresee",))
GUIDED, FORESEE = 4, 5
LOG_WEIGHT = var("log_weight")


class Stage(NamedTuple):
    """A routine, run once or for as long as the entry ``pending`` is positive, with fresh noise each time."""

    routine: int
    pending: int  # or -1
    normal_at: int
    normals: int
    uniform_at: int
    uniforms: int


class Program:
    """The routines of one model.

    A particle's record lies at the caller's offset: the state, the log weight, and in an auxiliary filter the
    log weight before the lookahead. All else lies in the first ``size`` entries of the workspace.

    Args:
        pieces: the name of a method of ``Step`` -> its graph.
        constants: the name of each array of constants -> where it starts in ``c``.
        lengths: those of the arrays ``p``, ``y``, ``u`` and ``x``.
    """

    def __init__(
        self, pieces: Mapping[str, Lowered], constants: Mapping[str, int], lengths: Mapping[str, int]
    ) -> None:
        self.states, self.auxiliary, self.lengths = lengths["x"], "foresee" in pieces, lengths
        self.record = self.states + 1 + self.auxiliary
        self.places = {name: Place(start, shared=True) for name, start in constants.items()}
        self.places |= {"x": Place(0, moves=True), "log_weight": Place(self.states, moves=True)}
        self.size = 0
        noise = {name: max(piece.draws[name] for piece in pieces.values()) for name in ("normal", "uniform")}
        fixed = {"p": lengths["p"], "t": 1, "y": lengths["y"], "u": lengths["u"]}
        for name, length in {**fixed, **noise, "sampler": samplers.ENTRIES, "kept": 0}.items():
            self.places[name] = Place(self.size)
            self.size += length

        self._stores: list[dict[Node, Node]] = [{}, {}]  # of each routine, variable -> value
        self._shared: dict[Node, Node] = {}
        self._turns: dict[samplers.Turn, Stage] = {}
        self.stages = {name: self._cut(_outcome(name, piece), piece) for name, piece in pieces.items()}
        self.plans = [[stage for name in plan for stage in self.stages.get(name, ())] for plan in PLANS]
        self.routines = [routine_of(stores, self.places) for stores in self._stores]
        self.compiled: dict[str, Any] = {}  # by the type of device

    def _entry(self, variable: Node) -> int:
        array, index = variable.value
        return int(self.places[array].offset + index)

    def _cut(self, outcome: dict[Node, Node], piece: Lowered) -> list[Stage]:
        """Each node is computed as early as it can be, and kept for the later routines that use it."""
        level: dict[Node, int] = {}
        inside: dict[Node, Node] = {}  # a node as its own routine computes it
        kept: dict[Node, Node] = {}
        stores: dict[int, dict[Node, Node]] = defaultdict(dict, enumerate(self._stores[:_PARTICLE]))
        draws: list[str] = []

        def seen_from(here: int, node: Node) -> Node:
            if level[node] == here or not node.args:
                return inside[node]
            known = kept if level[node] >= _PARTICLE else self._shared
            if node not in known:
                slot = var("kept", self.size - self.places["kept"].offset)
                self.size += 1
                is_condition = node.op in CONDITIONS
                stores[level[node]][slot] = indicator(inside[node]) if is_condition else inside[node]
                known[node] = slot > 0 if is_condition else slot
            return known[node]

        for node in ordered(outcome.values()):
            last = _PARTICLE + len(draws)
            if node.op in SAMPLED:
                for slot, argument in zip((samplers.FIRST, samplers.SECOND), node.args[:-1], strict=False):
                    stores[last][slot] = seen_from(last, argument)
                draws.append(node.op)
                level[node], inside[node] = last + 1, samplers.RESULT
            elif node.args:
                here = level[node] = max(level[arg] for arg in node.args)
                inside[node] = apply(node.op, *(seen_from(here, arg) for arg in node.args))
            else:
                level[node] = _LEVELS.get(node.value[0], FOR_FILTER) if node.op == "var" else FOR_FILTER
                inside[node] = node
        last = _PARTICLE + len(draws)
        stores[last] |= {slot: seen_from(last, value) for slot, value in outcome.items()}

        noise = [n for name in ("normal", "uniform") for n in (self.places[name].offset, piece.draws[name])]
        stages = [Stage(self._add(stores[_PARTICLE]), -1, *noise)]
        for k, law in enumerate(draws, _PARTICLE + 1):
            stages += [*map(self._turn, samplers.SAMPLERS[law]), Stage(self._add(stores[k]), -1, 0, 0, 0, 0)]
        return stages

    def _add(self, stores: dict[Node, Node]) -> int:
        self._stores.append(stores)
        return len(self._stores) - 1

    def _turn(self, turn: samplers.Turn) -> Stage:
        if turn not in self._turns:
            pending = -1 if turn.pending is None else self._entry(turn.pending)
            noise = self._entry(samplers.Z), turn.normals, self._entry(samplers.V), turn.uniforms
            self._turns[turn] = Stage(self._add(turn.updates()), pending, *noise)
        return self._turns[turn]


def routine_of(stores: Mapping[Node, Node], places: Mapping[str, Place], passes: int = 1) -> Routine:
    """A routine that sets variables to values, all at once."""
    # Storing a variable to itself reads it, and later uses take that reading: so none sees the new value.
    used = set(ordered(stores.values()))
    pairs = [*((slot, slot) for slot in stores if slot in used), *stores.items()]
    return Routine([Block([(slot.value[0], slot.value[1], value) for slot, value in pairs], passes)], places)


def _outcome(name: str, piece: Lowered) -> dict[Node, Node]:
    """What a piece does to the record. A particle that fails a check, or is not finite, loses its weight."""
    *moved, gained = piece.outputs
    state = list(moved[0].flat) if moved else []
    new = LOG_WEIGHT + rewrite([gained.item()], _without_round_trip)[0]
    valid = piece.valid & equal(new, new)
    for entry in state:
        valid &= abs(entry) < math.inf
    outcome = {LOG_WEIGHT: blend(valid, new, -math.inf), **{var("x", k): x for k, x in enumerate(state)}}
    return outcome | ({var("log_weight", 1): LOG_WEIGHT} if name == "foresee" else {})


def _without_round_trip(node: Node) -> Node:
    """log(a exp(b)) = log(a) + b. Most scales and rates that depend on the state are written so."""
    if node.op != "log":
        return node
    (inner,) = node.args
    factors = [inner.args, inner.args[::-1]] if inner.op == "mul" else [(None, inner)]
    for factor, power in factors:
        if power.op == "exp":
            return power.args[0] if factor is None else apply("log", factor) + power.args[0]
    return node
