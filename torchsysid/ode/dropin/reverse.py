"""Generate the routines of the reverse sweep, and run it."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from functools import cache, partial, reduce
from itertools import accumulate
from typing import Any

import numpy as np

from torchsysid.compiler import threads
from torchsysid.compiler.derivatives import pull_back
from torchsysid.compiler.graph import ZERO, Node, blend, var, variables
from torchsysid.compiler.native import WIDTH, Routines, load_kernel, workspace
from torchsysid.compiler.routine import Block, Place, Routine, stores
from torchsysid.compiler.tracing import lock
from torchsysid.ode.dropin.field import Field
from torchsysid.ode.dropin.forward import Job
from torchsysid.ode.dropin.jumps import crossings
from torchsysid.ode.dropin.kernel.sweep import Sweep, blocks
from torchsysid.ode.kernel.driver import TAPE_HEAD
from torchsysid.ode.kernel.layout import RATE, Layout, Settings

#: Steps that the first tape has room for. A longer solve is made again with a longer tape.
CAPACITY = 32
#: A gradient jumps where the derivative has a kink, so it gets tighter tolerances, while that is cheap.
KINK_DOUBT, FEW_KINKS = 10.0, 16


class _Code:
    """The machine code of a field's sweep, and the arguments that go with it."""

    def __init__(self, field: Field) -> None:
        plain, probe = field.program("states"), field.program("probe")
        m, n = plain.layout, field.n
        switches = len(field.jumps)
        offsets = accumulate((7 * n, n, switches, switches), initial=m.length)
        self.sweep = Sweep(switches, field.width - 1, *offsets)
        self.sums = self.sweep.adjoint + self.sweep.results
        self.lengths = probe.layout.length, self.sums + len(field.shared)
        self.capacity = CAPACITY

        rate = plain.routines()[RATE]
        places = {
            **rate.places,
            "weight": Place(0, moves=True),
            "pulled": Place(m.error),
            "sum": Place(self.sweep.adjoint + n),
            "earlier x": Place(m.x),
            "earlier t": Place(m.base_time),
            "elapsed": Place(m.ahead),
            "slope": Place(m.k),
            "held": Place(self.sweep.held),
            "change": Place(self.sweep.change),
        }
        pull = Routine([_pulling(field, field.rates, variables("weight", n))], places)
        routines = [pull, rate]
        if field.jumps:
            crossed, held, edges, weights = crossings(field.rates, field.jumps)
            parts = (
                Block(stores("held", crossed)),
                Block(stores("out", held)),
                _pulling(field, edges, weights, True),
            )
            routines += [Routine([part], places) for part in parts]
        self._routines = Routines(probe.routines()), Routines(routines)
        self._records = [np.array(record, dtype=np.int64) for record in (probe.layout, m, self.sweep)]
        forward, layout, sweep = (record.ctypes.data for record in self._records)
        self.arguments = forward, self._routines[0].address, layout, sweep, self._routines[1].address


_codes: weakref.WeakKeyDictionary[Field, _Code] = weakref.WeakKeyDictionary()


def _pulling(field: Field, outputs: Sequence[Node], weights: Sequence[Node], gated: bool = False) -> Block:
    """Stores the states' part of the gradient, and adds the parameters' part to their sums."""
    gradient = pull_back(outputs, weights, ("x", "p", "g"))
    sums = []
    for k, parameter in enumerate([*variables("p", field.width)[1 + field.n :], *field.shared]):
        if parameter in gradient:
            # An idle lane has weights of zero, which is enough unless a factor can be infinite.
            term = gradient[parameter]
            term = blend(var("gate") > 0, term, ZERO) if gated or term.risky else term
            sums.append(("sum", k, var("sum", k) + term))
    return Block([*stores("pulled", [gradient.get(x, ZERO) for x in variables("x", field.n)]), *sums])


def sweep_back(job: Job, theta: np.ndarray, given: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The gradient of ``sum(given * states)``, both ``[times, lanes, n]``, over all times but the first.

    Returns its part for each lane's state and own values, its part for ``field.shared``, and the statuses.
    It is garbage if any lane failed.
    """
    if 0 < job.field.kinks <= FEW_KINKS and not job.field.jumps:
        job = job.tighter(KINK_DOUBT)
    return job.quickly(partial(_sweep_back, theta, given))


def _sweep_back(theta: np.ndarray, given: np.ndarray, job: Job) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    field, count = job.field, len(theta)
    if field not in _codes:
        with lock:
            _codes[field] = _Code(field)
    code, kernel, schedule = _codes[field], _kernel(), job.grid.ends[field.timed]
    given = np.ascontiguousarray(given, dtype=np.float64)
    settings = np.array(job.settings)
    out, status, zeros = np.empty((count, code.sweep.results)), np.empty(count), np.zeros(count)
    arguments = [*code.arguments, settings.ctypes.data, count, job.grid.length]
    arguments += [array.ctypes.data for array in (job.values, theta, zeros)]
    arguments += [table.data_ptr() for table in (schedule.jobs, schedule.rows, schedule.segments)]
    arguments += [array.ctypes.data for array in (given, out, status)]
    sums = {}

    def task(first: int, stop: int, flag: int) -> None:
        (front, back), capacity = code.lengths, code.capacity
        while True:
            memory = workspace(1 + front + back + capacity * (TAPE_HEAD + field.n))
            needed, entry = memory.ctypes.data, 8 * WIDTH
            w = needed + entry
            kernel(
                first,
                stop,
                flag,
                w,
                w + front * entry,
                w + (front + back) * entry,
                capacity,
                needed,
                *arguments,
            )
            if not memory[0, 0]:
                break
            code.capacity = capacity = int(1.5 * memory[0, 0])
        sums[first] = memory[1 + front + code.sums : 1 + front + back].sum(axis=1)

    count = -(-count // WIDTH)
    step = count * (1e-7 + 2e-8 * field.n + 4e-9 * field.work)
    threads.run(task, count, step * (40 + job.grid.length), step * job.settings.steps)
    return out, reduce(np.add, [sums[first] for first in sorted(sums)]), status


@cache
def _kernel() -> Any:
    def words() -> dict[str, Any]:
        from torchsysid.compiler.simd import reader

        readers = {"read_layout": Layout, "read_settings": Settings, "read_sweep": Sweep}
        return {"RECORDS": True} | {name: reader(record) for name, record in readers.items()}

    kinds = "int int ints lanes lanes lanes int floats " + "ints " * 5 + "floats int int " + "floats " * 9
    return load_kernel(blocks, kinds, words)
