"""Refuse a DAE whose index is above 1, before any solve."""

from __future__ import annotations

import math

import numpy as np
import torch

from torchsysid.core.importing import library
from torchsysid.ode.eager import EagerSystem
from torchsysid.ode.engine import Work
from torchsysid.ode.system import System


def check_index(system: System, probe: Work) -> None:
    """Raise unless each algebraic equation can be paired with an algebraic state that it contains."""
    eager, algebraic = EagerSystem(system), list(system.declared.algebraic)
    count, device = 1 + len(algebraic), system.free.device
    theta, segment = probe.theta.expand(count, -1), probe.schedule.segments[:1].expand(count, -1)
    contains = np.zeros((len(algebraic), len(algebraic)), dtype=bool)
    with torch.no_grad():
        guess, zero = eager.initial(theta, segment), theta.new_zeros(count)
        for shift, change in ((0.0, math.nan), (0.1, math.nan), (0.1, 1.0), (1.0, -3.0)):
            x = guess * (1 + shift) + shift * torch.linspace(0.5, 1, guess.shape[1], device=device)
            x[range(1, count), algebraic] += change
            residuals = eager.rate(theta, zero, zero, x, segment)[:, algebraic]
            contains |= (residuals[1:] != residuals[:1]).T.cpu().numpy()
    graphs = library("scipy.sparse.csgraph")
    sparse = library("scipy.sparse")
    unpaired = graphs.maximum_bipartite_matching(sparse.csr_array(contains), perm_type="row") < 0
    if unpaired.any():
        names = [system.declared.states[i] for i in np.array(algebraic)[unpaired]]
        raise ValueError(
            f"the algebraic equations do not determine {names}, so the DAE has an index above 1. Only index 1 "
            "is solved: differentiate a constraint in time until an algebraic state appears in it"
        )
