"""Solve again those lanes that the first, cheapest way did not suit."""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor

from torchsysid.ode.engine import Work
from torchsysid.ode.kernel.control import ALL_THE_WAY
from torchsysid.ode.kernel.layout import REGROWN, STIFF

#: Each lane's output and status.
Solved = tuple[Tensor, Tensor]


def with_switch(attempt: Callable[[Work, bool], Solved], work: Work, algebraic: bool) -> Solved:
    """Solve explicitly, then the lanes that turned out stiff again, packed together, implicitly."""
    out, status = attempt(work, algebraic)
    if not algebraic and status.any():
        stiff = (status == STIFF).nonzero()[:, 0]
        if len(stiff):
            out[stiff], status[stiff] = attempt(work.take(stiff), True)
    return out, status


def with_regrowth(solve: Callable[[Work], Solved], work: Work) -> Solved:
    """Solve, then the lanes in which a state grew back from next to nothing again, with no absolute tolerance.

    A lane that cannot be solved so, because its smallest values are rounding noise, keeps its first result.
    """
    out, status = solve(work)
    if status.any() and len(lanes := (status >= REGROWN).nonzero()[:, 0]):
        status[lanes] -= REGROWN
        strict = work.settings._replace(atol=-ALL_THE_WAY)
        again, ended = solve(work.take(lanes)._replace(settings=strict))
        solved = ended % REGROWN == 0
        out[lanes[solved]], status[lanes[solved]] = again[solved], 0.0
    return out, status
