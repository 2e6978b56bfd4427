"""Run a traced function as machine code, for comparison with eager torch."""

import ctypes

import numpy as np
import torch

from torchsysid.compiler.derivatives import gradient
from torchsysid.compiler.graph import ZERO, indicator, var
from torchsysid.compiler.native import WIDTH, Routines, workspace
from torchsysid.compiler.routine import Block, Place, Routine, stores
from torchsysid.compiler.tracing import Tracer

ROUTINE = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)


def routine_of(trace, n, jacobian=True):
    lowered = trace.lower("c")
    outputs = list(lowered.outputs[0].flat)
    slopes = [gradient(y, ["x"]) for y in outputs] if jacobian else []
    values = [
        indicator(lowered.valid),
        *outputs,
        *(s.get(var("x", j), ZERO) for s in slopes for j in range(n)),
    ]
    places = {"x": Place(0), "y": Place(n), "c": Place(0, shared=True)}
    return Routine([Block(stores("y", values))], places), len(outputs), len(values)


def compiled(function, x, jacobian=True):
    """Values [P, m], Jacobians [P, m, n] and validity [P] of ``function`` at the rows of ``x``."""
    count, n = x.shape
    trace = Tracer(lambda x: [function(x)], {"x": torch.ones(n, dtype=torch.float64)})()
    routine, m, size = routine_of(trace, n, jacobian)
    code, w, rows = Routines([routine]), workspace(n + size), []
    for block in x.split(WIDTH):
        w[:n, : len(block)] = block.numpy().T
        constants = np.array([*trace.constants, 0.0])
        ROUTINE(int(code.table[0]))(w.ctypes.data, constants.ctypes.data, 0)
        rows.append(w[n:, : len(block)].T.copy())
    y = torch.from_numpy(np.concatenate(rows))
    return y[:, 1 : 1 + m], y[:, 1 + m :].reshape(count, m, n if jacobian else 0), y[:, 0] > 0
