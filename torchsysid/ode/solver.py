"""A model and its data, kept ready to solve on whichever engine can take the model as it is now."""

from __future__ import annotations

import math
import numbers

import numpy as np
import torch

from torchsysid.compiler.cuda import require_cuda
from torchsysid.compiler.errors import KeptTensor, Unsupported, step_aside
from torchsysid.core.free import FreeParameters
from torchsysid.core.importing import library
from torchsysid.data.table import Data
from torchsysid.models.ode import ODE
from torchsysid.ode.compiled import Tracers
from torchsysid.ode.eager import EagerSystem
from torchsysid.ode.engine import Engine, Work
from torchsysid.ode.kernel.control import PEAK_FRACTION
from torchsysid.ode.kernel.layout import Settings
from torchsysid.ode.schedule import Schedule
from torchsysid.ode.system import System
from torchsysid.ode.torch_engine import TorchEngine

RTOL = 1e-8
MAX_STEPS = 100_000


def settings_for(rtol: float = RTOL, atol: float | None = None, max_steps: int = MAX_STEPS) -> Settings:
    """Checked solver settings. Each row and each change of an input adds a thousandth to the steps."""
    if not (isinstance(rtol, numbers.Real) and 1e-15 <= rtol < 1):
        raise ValueError(f"rtol must be a number from 1e-15 to below 1, not {rtol!r}")
    if atol is not None and not (isinstance(atol, numbers.Real) and 0 <= atol < math.inf):
        raise ValueError(
            f"atol must be a number of at least 0, or None to follow each state's size, not {atol!r}"
        )
    if not (isinstance(max_steps, numbers.Real) and max_steps >= 1):
        raise ValueError(f"max_steps must be at least 1, not {max_steps!r}")
    absolute = -PEAK_FRACTION if atol is None else float(atol)
    return Settings(float(rtol), absolute, float(max_steps), max_steps / 1000)


class Solver:
    """``measured`` solves for the loss of the data, and otherwise for the outputs at all of their rows.

    ``from_zero`` starts a model that leaves ``t0`` unset at 0, whatever the first time.
    """

    def __init__(
        self,
        model: ODE,
        data: Data,
        free: FreeParameters,
        engine: str,
        settings: Settings,
        measured: bool,
        from_zero: bool = False,
    ) -> None:
        self.system = System(model, free, bool(data.sd) and measured)
        declared = self.system.declared
        if from_zero and declared.t0 is None:
            declared = declared._replace(t0=0.0)
        self.schedule = Schedule.of(declared, data, free.device, measured)
        self.settings, self.wanted = settings, engine
        first = self.schedule.numbers[:1]
        self._probe = Work(free.local(free.values()[None], first), first, self.schedule, settings)
        self._tracers = Tracers(self.system, self._probe.theta[0], measured)
        self._torch: TorchEngine | None = None
        if self.system.declared.algebraic:
            self._check_index()

    def engine(self) -> Engine:
        """The engine for the model as it is now."""
        reason = None
        if self.wanted != "torch":
            try:
                if self.system.free.device.type != "cpu":
                    require_cuda(self.system.free.device)
                return self._tracers.engine()
            except Unsupported as refusal:
                reason = str(refusal)
            except Exception as error:  # if the model is at fault, the torch engine raises it again
                if isinstance(error, KeptTensor) or self.wanted == "compiled":
                    raise
                reason = f"cannot trace the model, which raised {error!r}"
            if self.wanted == "compiled":
                raise ValueError(f"{reason}. Use engine='auto' to run the model on the torch engine")
        if self._torch is None:
            self._torch = TorchEngine(self.system, self._probe)
            if reason:
                step_aside(reason)
        return self._torch

    def _check_index(self) -> None:
        """Raise unless each algebraic equation can be paired with an algebraic state that it contains."""
        eager, algebraic = EagerSystem(self.system), list(self.system.declared.algebraic)
        count, device = 1 + len(algebraic), self.system.free.device
        theta, segment = self._probe.theta.expand(count, -1), self.schedule.segments[:1].expand(count, -1)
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
            names = [self.system.declared.states[i] for i in np.array(algebraic)[unpaired]]
            raise ValueError(
                f"the algebraic equations do not determine {names}, so the DAE has an index above 1. Only index 1 "
                "is solved: differentiate a constraint in time until an algebraic state appears in it"
            )
