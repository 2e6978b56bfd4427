"""The forward solve whose steps are taken back."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np

from torchsysid.compiler.derivatives import push_forward
from torchsysid.compiler.graph import Node, var
from torchsysid.compiler.routine import Block, Place, Routine, stores
from torchsysid.ode.program import Program


@dataclass(eq=False)
class Probe(Program):
    """Carries one sensitivity, along the ``tangents`` of some variables, for the error control alone.

    A state at rest needs no steps, but its gradient does. Steps that resolve the probe resolve the gradient.
    """

    tangents: Mapping[Node, Node] = field(default_factory=dict)

    def with_sensitivities(
        self,
        values: Sequence[Node],
        places: dict[str, Place],
        to: int | None = None,
        scales: Sequence[Node] | None = None,
    ) -> Routine:
        moving = {var("x", i): var("dx", i) for i in range(self.layout.n)}
        both = [*values, *push_forward(values, {**self.tangents, **moving})]
        return Routine([Block(stores("out", both))], places | {"out": Place(to or 0, moves=to is None)})


@lru_cache(16)
def arbitrary(count: int) -> np.ndarray:
    """A direction with no small entry and no pattern, the same at every call."""
    draws = np.random.default_rng(0).uniform(-0.7, 0.7, count)
    return draws + np.copysign(0.3, draws)
