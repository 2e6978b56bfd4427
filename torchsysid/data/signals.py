"""Inputs and doses as piecewise polynomials, cut wherever a solver must not step across."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from torchsysid.core.importing import library
from torchsysid.data.cells import changes
from torchsysid.data.table import Data

DEGREES = {"hold": 0, "linear": 1, "cubic": 3}


@dataclass(frozen=True)
class Segments:
    """The stretches of time in which every input is one polynomial and no impulse falls.

    Attributes:
        table: ``[segments, 1 + sum(degree + 1) + impulses]``. A row holds the segment's start, then each
            input's coefficients in powers of (t - start), lowest first, then the amount of each impulse
            applied at the start. A segment includes its start, and an experiment's last one never ends.
        offsets: ``[experiments + 1]``. Experiment ``e`` has the rows ``offsets[e]:offsets[e + 1]``.
        degrees: each input's degree.
    """

    table: np.ndarray
    offsets: np.ndarray
    degrees: tuple[int, ...]


class _Grid:
    """The distinct times of each experiment, its start among them, one experiment after another."""

    def __init__(self, data: Data, starts: np.ndarray) -> None:
        times, counts = data.times[data.order], np.diff(data.offsets)
        early = np.add.reduceat(times < np.repeat(starts, counts), data.offsets[:-1], dtype=np.int64)
        slots = data.offsets[:-1] + early
        times = np.insert(times, slots, starts)
        experiment = np.repeat(np.arange(len(starts)), counts + 1)
        new = changes(times) | changes(experiment)
        point, inserted = new.cumsum() - 1, slots + np.arange(len(starts))
        self.times, self.experiment = times[new], experiment[new]
        self.starts = point[inserted]  # each experiment's first point that counts
        self.of_row = np.delete(point, inserted)  # the point of each row of data.order


def segments(
    data: Data,
    inputs: Sequence[str],
    interpolate: str | Mapping[str, str],
    impulses: Sequence[str],
    starts: np.ndarray,
) -> Segments:
    """Cut each experiment, from its entry of ``starts`` on, at every change of an input and every impulse.

    Empty cells are passed over, the end values hold outside the rows, and impulses at one time add up.
    """
    degrees = input_degrees(inputs, interpolate)
    starts = np.array(starts, dtype=np.float64)
    if not inputs and not impulses:
        return Segments(starts[:, None], np.arange(len(starts) + 1), degrees)
    data.check_distinct([*inputs, *impulses])
    grid = _Grid(data, starts)
    signals = [_Signal(data, grid, name, degree) for name, degree in zip(inputs, degrees, strict=True)]
    doses = [_doses(data, grid, name) for name in impulses]
    cut = np.zeros(len(grid.times), dtype=bool)
    for where in [grid.starts, *(signal.breaks() for signal in signals), *(dose != 0 for dose in doses)]:
        cut[where] = True
    points = np.flatnonzero(cut & (grid.times >= starts[grid.experiment]))
    columns = [grid.times[points], *(signal.at(points) for signal in signals), *(d[points] for d in doses)]
    offsets = np.append(np.searchsorted(points, grid.starts), len(points))
    return Segments(np.column_stack(columns), offsets, degrees)


def input_values(cell: Callable[[int], Any], time: Any, degrees: Sequence[int]) -> list[Any]:
    """Each input at ``time``, from a segment whose column k is ``cell(k)``: as tensors, or as a graph's nodes."""
    since, column, values = time - cell(0), 1, []
    for degree in degrees:
        value = cell(column + degree)
        for power in reversed(range(degree)):
            value = value * since + cell(column + power)
        values.append(value)
        column += degree + 1
    return values


def input_degrees(inputs: Sequence[str], interpolate: str | Mapping[str, str]) -> tuple[int, ...]:
    """Each input's polynomial degree. An input that a mapping leaves out is held."""
    if isinstance(interpolate, Mapping):
        for name in interpolate:
            if name not in inputs:
                raise ValueError(f"interpolate names {name!r}, which is not one of the inputs {list(inputs)}")
        given, kinds = list(interpolate.values()), [interpolate.get(name, "hold") for name in inputs]
    else:
        given, kinds = [interpolate], [interpolate] * len(inputs)
    for kind in given:
        if not isinstance(kind, str) or kind not in DEGREES:
            raise ValueError(
                f"interpolate must be 'hold', 'linear' or 'cubic', or map inputs to those, not {kind!r}"
            )
    return tuple(DEGREES[kind] for kind in kinds)


class _Signal:
    """One input: a polynomial that starts at each knot, the knots being the points where it has a value."""

    def __init__(self, data: Data, grid: _Grid, name: str, degree: int) -> None:
        self.grid = grid
        self.knots, values = _knots(data, grid, name)
        self.first = np.flatnonzero(changes(grid.experiment[self.knots]))
        self.coefficients = _coefficients(grid.times[self.knots], values, self.first, degree)

    def breaks(self) -> np.ndarray:
        """The knots at which the polynomial is not the one before, continued."""
        c = self.coefficients
        before = np.roll(c, 1, axis=0)
        before[self.first] = 0.0
        before[self.first, 0] = c[self.first, 0]
        if c.shape[1] == 1:
            return self.knots[c[:, 0] != before[:, 0]]
        # These signals are continuous, so two straight pieces of one slope lie on one line.
        return self.knots[(c[:, 1] != before[:, 1]) | c[:, 2:].any(axis=1) | before[:, 2:].any(axis=1)]

    def at(self, points: np.ndarray) -> np.ndarray:
        """``[points, degree + 1]``: the polynomial in force at each point, expanded about that point."""
        first = self.first[self.grid.experiment[points]]
        knot = np.maximum(np.searchsorted(self.knots, points, side="right") - 1, first)
        c, shift = self.coefficients[knot], self.grid.times[points] - self.grid.times[self.knots[knot]]
        c[shift < 0, 1:] = 0.0
        degree = c.shape[1] - 1
        for lowest in range(degree):  # Horner's rule, repeated, moves a polynomial's origin
            for power in range(degree - 1, lowest - 1, -1):
                c[:, power] += shift * c[:, power + 1]
        return c


def _knots(data: Data, grid: _Grid, name: str) -> tuple[np.ndarray, np.ndarray]:
    values = data.column(name)[data.order]
    known = ~np.isnan(values)
    empty = ~np.logical_or.reduceat(known, data.offsets[:-1])
    if empty.any():
        label = data.experiments[int(empty.argmax())]
        where = f" of experiment {label!r}" if len(empty) > 1 else ""
        raise ValueError(f"the input {name!r} is empty in every row{where}. Give it at least one value")
    rows, points, values = data.order[known], grid.of_row[known], values[known]
    new = changes(points)
    clash = ~new & changes(values)
    if clash.any():
        i = int(clash.argmax())
        raise ValueError(
            f"{data.locate(name, rows[i])}: the input has two different values, {values[i - 1]} and "
            f"{values[i]}, at time {grid.times[points[i]]:g} of one experiment. If several runs were merged, "
            "label them in a column named 'experiment', or name that column with experiment=..."
        )
    return points[new], values[new]


def _coefficients(times: np.ndarray, values: np.ndarray, first: np.ndarray, degree: int) -> np.ndarray:
    """``[knots, degree + 1]``, constant from each experiment's last knot on."""
    c = np.zeros((len(times), degree + 1))
    c[:, 0] = values
    ends = np.append(first[1:], len(times))
    if degree == 1:
        inner = np.delete(np.arange(len(times)), ends - 1)
        c[inner, 1] = (values[inner + 1] - values[inner]) / (times[inner + 1] - times[inner])
    elif degree == 3:
        varies = np.minimum.reduceat(values, first) < np.maximum.reduceat(values, first)
        for start, end in zip(first[varies], ends[varies], strict=True):
            c[start : end - 1] = (
                library("scipy.interpolate").CubicSpline(times[start:end], values[start:end]).c[::-1].T
            )
    return c


def _doses(data: Data, grid: _Grid, name: str) -> np.ndarray:
    """The amount given at each point of the grid."""
    amounts, first = np.nan_to_num(data.column(name)[data.order]), data.offsets[:-1]
    constant = np.minimum.reduceat(amounts, first) == np.maximum.reduceat(amounts, first)
    repeated = (amounts[first] != 0) & (np.diff(data.offsets) > 1)
    if (constant.all() and repeated.any()) or (len(data) > 1 and amounts[0] and not np.ptp(amounts)):
        raise ValueError(
            f"the impulse column {name!r} repeats one value in every row of an experiment, so it would be "
            f"given again at each row. If it is a covariate, declare inputs = ({name!r},) and read it in "
            "initial(u). If it is a dose, leave it empty or 0 in the rows where none is given"
        )
    early = (amounts != 0) & (grid.of_row < grid.starts[grid.experiment[grid.of_row]])
    if early.any():
        raise ValueError(
            f"{data.locate(name, data.order[early.argmax()])}: this impulse comes before the model's t0, so "
            "it would be lost. Set an earlier t0, or t0 = 'first'"
        )
    return np.bincount(grid.of_row, amounts, len(grid.times))
