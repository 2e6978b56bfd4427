"""A stiff DAE: Robertson's reactions"""

from __future__ import annotations

from functools import partial

import casadi
import numpy as np
import torch

import torchsysid as sysid
from benchmarks.harness import Row, accuracies, empty_cache, loosest, relative_error, side_by_side, timed
from tests.problems import Robertson

CANDIDATES, CHECKED = 1024, 64
TIMES = np.geomspace(1e-4, 1e6, 21)
SIZES = np.array([1, 3e-5, 1])  # of the three states: their standard deviations and absolute tolerances


def idas(count, rtol):
    """A CasADi function from ``[count, 3]`` rate constants to the ``[count, times, 3]`` states."""
    x, z, k = casadi.SX.sym("x", 2), casadi.SX.sym("z"), casadi.SX.sym("k", 3)
    net = k[0] * x[0] - k[1] * x[1] * z
    dae = {
        "x": x,
        "z": z,
        "p": k,
        "ode": casadi.vertcat(-net, net - k[2] * x[1] ** 2),
        "alg": x[0] + x[1] + z - 1,
    }
    atol = list(max(rtol / 100, 1e-15) * SIZES)  # no lower than the constraint's rounding error
    options = {"reltol": rtol, "abstolv": atol, "max_num_steps": 10**5}
    solver = casadi.integrator("robertson", "idas", dae, 0, TIMES, options)
    mapped = solver.map(count, "thread", torch.get_num_threads())

    def states(theta):
        found = mapped(x0=[1, 0], z0=0, p=theta.T)
        return np.vstack([found["xf"].full(), found["zf"].full()]).T.reshape(count, len(TIMES), 3)

    return states


def run() -> list[Row]:
    rng, rates = np.random.default_rng(0), np.array([Robertson.constants])
    y = idas(1, 1e-10)(rates)[0] * (1 + 0.05 * rng.standard_normal((len(TIMES), 3)))
    theta = rates * 10 ** rng.uniform(-0.5, 0.5, (CANDIDATES, 3))

    def theirs(count, rtol):
        states = idas(count, rtol)
        return lambda: (((states(theta[:count]) - y) / SIZES) ** 2).sum(axis=(1, 2))

    table = dict(zip(Robertson.states, y.T, strict=True), t=TIMES)
    data = sysid.Data(table, sd=dict(zip(Robertson.states, SIZES, strict=True)))
    with empty_cache():
        ours = partial(sysid.Problem(Robertson(), data).losses, torch.from_numpy(theta))
        first, losses = timed(ours)
        truth = theirs(CHECKED, 1e-13)()
        error = relative_error(losses[:CHECKED], truth)
        rtol = loosest(lambda rtol: relative_error(theirs(CHECKED, rtol)(), truth), error)
        seconds = side_by_side(ours, theirs(CANDIDATES, rtol))
    note = accuracies(error, relative_error(theirs(CHECKED, rtol)(), truth), first)
    return [Row("1,024 candidates, 21 times up to 1e6", "CasADi with IDAS", *seconds, 10, note)]
