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


def with_regrowth(solve: Callable[[Work], Solved], work: Work, rows: int) -> Solved:
    """Solve, then again with no absolute tolerance where a state grew back from next to nothing by itself.

    A state that was driven up instead shows in that a looser solve gives the same ``rows`` of output. A lane
    whose smallest values are rounding noise cannot be solved so strictly, and keeps its first result.
    """
    out, status = solve(work)
    if not (status.any() and len(lanes := (status >= REGROWN).nonzero()[:, 0])):
        return out, status

    def again(atol: float) -> Solved:
        values, ended = solve(work.take(lanes)._replace(settings=work.settings._replace(atol=atol)))
        return values, ended % REGROWN == 0

    plain = status[lanes] == REGROWN
    status %= REGROWN
    looser, solved = again(100 * work.settings.atol)
    first, looser = (part.reshape(len(lanes), max(rows, 1), -1) for part in (out[lanes], looser))
    slack = min(1e3 * work.settings.rtol, 0.1) * first.abs().amax(dim=1, keepdim=True)
    lanes = lanes[~(plain & solved & ((first - looser).abs() <= slack).flatten(1).all(dim=1))]
    if len(lanes):
        strict, solved = again(-ALL_THE_WAY)
        out[lanes[solved]], status[lanes[solved]] = strict[solved], 0.0
    return out, status
