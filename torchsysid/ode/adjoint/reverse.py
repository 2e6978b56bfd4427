"""Generate the routines of the reverse sweep, and run it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache, reduce
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from torchsysid.compiler import threads
from torchsysid.compiler.derivatives import pull_back
from torchsysid.compiler.graph import ONE, ZERO, Node, blend, ordered, var, variables
from torchsysid.compiler.native import WIDTH, Routines, load_kernel, workspace
from torchsysid.compiler.routine import Block, Place, Routine, stores
from torchsysid.ode.adjoint.jumps import crossings
from torchsysid.ode.adjoint.kernel.sweep import Sweep, blocks
from torchsysid.ode.adjoint.probe import Probe
from torchsysid.ode.kernel.driver import TAPE_HEAD
from torchsysid.ode.kernel.layout import OUT_OF_STEPS, RATE, Layout, Settings
from torchsysid.ode.program import Program, Readout
from torchsysid.ode.schedule import Schedule

#: Steps that the first tape has room for. A longer solve is made again with a longer tape.
CAPACITY = 32
_ENTRY = 8 * WIDTH  # bytes


class Cells(NamedTuple):
    """What the loss reads as ``row``: for row r of lane k, the entries of ``table`` from ``r * by_row + k * by_lane``.

    The rows that count are those of ``schedule``, which has the times and jobs of the forward solve.
    """

    schedule: Schedule
    table: np.ndarray
    by_row: int
    by_lane: int


class Reverse:
    """The machine code for the gradient of ``loss``, summed over the rows. It reads ``width`` entries of ``row``.

    Args:
        wanted: variables for which each lane gets its own gradient.
        shared: variables for which the gradient is summed over the lanes.
        switches: the comparisons and roundings whose jumps count, in a model without inputs or doses.
    """

    def __init__(
        self,
        probe: Probe,
        loss: Node,
        width: int,
        wanted: Sequence[Node],
        shared: Sequence[Node] = (),
        switches: Sequence[Node] = (),
    ) -> None:
        equations = probe.equations
        plain = Program(equations, Readout([], True, width), probe.constants, 0, False)
        m, n = plain.layout, plain.layout.n
        offsets = accumulate((7 * n, n, len(switches), len(switches), n), initial=m.length)
        self._sweep = sweep = Sweep(len(switches), len(wanted), *offsets)
        self._n, self._summed = n, [*wanted, *shared]
        self._lengths = probe.layout.length, sweep.sums + len(self._summed)
        self._capacity, self._work = CAPACITY, sum(node.op != "var" for node in ordered(equations.rates))

        rate, weights = plain.routines()[RATE], variables("weight", n)
        parts = [
            self._pulling(equations.rates, weights),
            self._pulling([loss], [ONE], gated=True),
            self._pulling(equations.start, weights),
        ]
        if switches:
            crossed, held, edges, factors = crossings(equations.rates, switches)
            parts += [Block(stores("held", crossed)), Block(stores("out", held))]
            parts.append(self._pulling(edges, factors, gated=True))
        places = {
            **rate.places,
            "weight": Place(0, moves=True),
            "pulled": Place(m.error),
            "sum": Place(sweep.sums),
            "earlier x": Place(m.x),
            "earlier t": Place(m.base_time),
            "elapsed": Place(m.ahead),
            "slope": Place(m.k),
            "held": Place(sweep.held),
            "change": Place(sweep.change),
        }
        routines = [Routine([part], places) for part in parts]
        routines.insert(RATE, rate)
        self._routines = Routines(probe.routines()), Routines(routines)
        self._records = [np.array(record, dtype=np.int64) for record in (probe.layout, m, sweep)]
        forward, layout, offsets_at = (record.ctypes.data for record in self._records)
        self._arguments = forward, self._routines[0].address, layout, offsets_at, self._routines[1].address

    def _pulling(self, outputs: Sequence[Node], weights: Sequence[Node], gated: bool = False) -> Block:
        """Stores the states' part of the gradient, and adds the other variables' part to their sums."""
        gradient = pull_back(outputs, weights, {"x", *(node.value[0] for node in self._summed)})
        sums = []
        for k, variable in enumerate(self._summed):
            if variable in gradient:
                # An idle lane has weights of zero, which is enough unless a factor can be infinite.
                term = gradient[variable]
                term = blend(var("gate") > 0, term, ZERO) if gated or term.risky else term
                sums.append(("sum", k, var("sum", k) + term))
        return Block([*stores("pulled", [gradient.get(x, ZERO) for x in variables("x", self._n)]), *sums])

    def __call__(
        self,
        constants: np.ndarray,
        theta: np.ndarray,
        job: np.ndarray,
        schedule: Schedule,
        settings: Settings,
        cells: Cells,
        most_bytes: float = math.inf,
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The gradients for ``wanted`` and for ``shared``, which are garbage if any lane failed, and the statuses.

        The arrays are contiguous floats. Lanes whose tape would take over ``most_bytes`` are out of steps.
        """
        kernel, count, sweep = _kernel(), len(theta), self._sweep
        out, status, numbers = np.empty((count, sweep.results)), np.empty(count), np.array(settings)
        arguments = [*self._arguments, count, cells.by_row, cells.by_lane]
        arguments += [
            array.ctypes.data for array in (numbers, constants, theta, job, cells.table, out, status)
        ]
        arguments += [
            table.data_ptr()
            for table in (schedule.jobs, cells.schedule.jobs, schedule.rows, schedule.segments)
        ]
        (front, back), sums = self._lengths, {}

        def task(first: int, stop: int, flag: int) -> None:
            capacity = self._capacity
            while True:
                memory = workspace(1 + front + back + capacity * (TAPE_HEAD + self._n))
                needed = memory.ctypes.data
                w, v, tape = (needed + _ENTRY * at for at in (1, 1 + front, 1 + front + back))
                kernel(first, stop, flag, w, v, tape, capacity, needed, *arguments)
                if not memory[0, 0]:
                    break
                capacity = int(1.5 * memory[0, 0])
                if capacity * (TAPE_HEAD + self._n) * _ENTRY > most_bytes:
                    status[first * WIDTH : stop * WIDTH] = OUT_OF_STEPS
                    break
                self._capacity = capacity
            sums[first] = memory[1 + front + sweep.sums + sweep.results : 1 + front + back].sum(axis=1)

        vectors, stops = -(-count // WIDTH), cells.schedule.stops
        step = vectors * (1e-7 + 2e-8 * self._n + 4e-9 * self._work)
        threads.run(
            task, vectors, step * (40 + stops), step * (settings.steps + settings.steps_per_stop * stops)
        )
        return out, reduce(np.add, [sums[first] for first in sorted(sums)]), status


@cache
def _kernel() -> Any:
    def words() -> dict[str, Any]:
        from torchsysid.compiler.simd import reader

        readers = {"read_layout": Layout, "read_settings": Settings, "read_sweep": Sweep}
        return {"RECORDS": True} | {name: reader(record) for name, record in readers.items()}

    kinds = "int int ints lanes lanes lanes int floats " + "ints " * 5 + "int " * 3 + "floats " * 11
    return load_kernel(blocks, kinds, words)
