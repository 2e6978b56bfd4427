"""What the kernels, the generated routines and their callers agree on."""

from __future__ import annotations

from itertools import accumulate
from typing import NamedTuple

# How a lane ended.
SOLVED, STIFF, NOT_FINITE, OUT_OF_STEPS, INCONSISTENT, BAD_MEASUREMENT = range(6)
#: Added to the status of a lane in which a state grew back from a size at which it was not held to rtol,
#: or would have, but for a long implicit step.
REGROWN, HELD_DOWN = 8, 16
FAILURES = {
    NOT_FINITE: "the state or its derivative blew up or became NaN",
    OUT_OF_STEPS: "the solver ran out of steps (raise max_steps, or smooth a switch that chatters)",
    INCONSISTENT: "the algebraic equations have no solution near the guess in initial(), or are singular "
    "there, as in a DAE of index above 1",
    BAD_MEASUREMENT: "the outputs or their likelihood were not finite (a distribution got an invalid "
    "argument, or a measurement lies outside its support)",
}

# The model's routines. Each reads the state from ``y`` and the time from ``t``, except where said.
START = 0  # the first state -> at; 1 for each differential state -> mass
RATE = 1  # the derivative -> at
MEASURE = 2  # the values of the row in ``row`` -> out
DOSE = 3  # adds ``gate`` times the segment's impulses to x
BREAK = 4  # the time until the model's next switch -> ahead
JACOBIAN = 5  # at x and ``base_time``: the nonzeros of df/dx -> jacobian, and df/dt -> drift
CURVATURE = 6  # at x and ``base_time``: the sensitivities of (df/dx, df/dt) times ``along`` -> at
FACTOR = 7  # ``gate`` times the mass, less the Jacobian, factored without swaps -> lu; its largest multiplier -> at
SOLVE = 8  # with those factors, in place at ``at``

# The columns of the table of jobs. A job is one experiment, or some of its rows.
ROW, ROW_STOP, SEGMENT, SEGMENT_STOP, ORIGIN, END, LONGEST_STEP = range(7)
JOB_WIDTH = 7


class Settings(NamedTuple):
    """With ``atol`` below zero, each state is held to ``rtol`` down to ``-atol`` times its largest size so far."""

    rtol: float
    atol: float
    steps: float  # a lane's budget, to which it adds ...
    steps_per_stop: float  # ... this for each of its rows and segments


class Layout(NamedTuple):
    """Sizes, and from ``t`` on, offsets into the workspace.

    A vector of states is followed by its sensitivities, one direction after the other: ``size`` entries in
    all. The ``values`` of a row are followed by theirs in the same way. A ``row`` or ``segment`` is
    followed by the time of the next.
    """

    n: int
    directions: int  # the first parameters, for which sensitivities are carried
    size: int
    parameters: int
    segment_width: int
    row_width: int
    values: int
    sums: int  # 0 stores every row. Otherwise: the loss, its gradient, and a lower triangle of curvature
    algebraic: int
    breaks: int
    timed: int  # whether steps are limited, because the derivative may hide a pulse
    sparse: int  # whether the model has FACTOR and SOLVE
    persists: int  # whether the explicit stepper keeps the lanes that turn out stiff
    t: int
    base_time: int
    origin: int
    gate: int
    ahead: int
    p: int
    segment: int
    row: int
    x: int
    y: int
    new: int
    error: int
    peak: int
    k: int
    out: int
    total: int
    rising: int
    mass: int
    drift: int
    along: int
    jacobian: int
    lu: int
    swaps: int
    length: int

    @classmethod
    def plan(
        cls,
        *,
        n: int,
        directions: int,
        parameters: int,
        segment_width: int,
        row_width: int,
        values: int,
        store: bool,
        implicit: bool,
        algebraic: bool,
        breaks: bool,
        timed: bool,
        sparse: bool = False,
        persists: bool = False,
    ) -> Layout:
        size, square = n * (1 + directions), n * n * implicit
        sums = 0 if store else 1 + directions + (directions * (directions + 1) // 2 if values > 1 else 0)
        lengths = [1] * 5 + [parameters, segment_width + 1, row_width + 1] + [size] * 5
        lengths += [(8 if implicit else 7) * size]
        lengths += [values * (1 + directions), sums, n, n, n, n + 1, square, square, square]
        sizes = (n, directions, size, parameters, segment_width, row_width, values, sums)
        return cls._make(
            [*sizes, *map(int, (algebraic, breaks, timed, sparse, persists)), 0, *accumulate(lengths)]
        )
