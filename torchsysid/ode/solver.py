"""A model and its data, kept ready to solve on whichever engine can take the model as it is now."""

from __future__ import annotations

import math
import numbers

from torch import nn

from torchsysid.compiler.cuda import require_cuda
from torchsysid.compiler.errors import KeptTensor, Unsupported, step_aside
from torchsysid.core.free import FreeParameters
from torchsysid.data.table import Data
from torchsysid.models.ode import ODE, Declaration
from torchsysid.ode.dae import check_index
from torchsysid.ode.engine import Engine, Work
from torchsysid.ode.kernel.control import PEAK_FRACTION
from torchsysid.ode.kernel.layout import Settings
from torchsysid.ode.schedule import Schedule
from torchsysid.ode.torch_engine import TorchEngine
from torchsysid.ode.tracers import Tracers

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


def signature(model: nn.Module) -> object:
    """Changes when the model's parameters or declarations do, so that what was made for it must be made again."""
    return FreeParameters.signature(model), isinstance(model, ODE) and Declaration.signature(model)


class Solver:
    """Solves on ``schedule``: for the loss if the tracers are for measured rows, and otherwise for the outputs.

    ``from_zero`` starts a model that leaves ``t0`` unset at 0, whatever the first time.
    """

    def __init__(
        self, tracers: Tracers, data: Data, engine: str, settings: Settings, from_zero: bool = False
    ) -> None:
        self.system, declared = tracers.system, tracers.system.declared
        if from_zero and declared.t0 is None:
            declared = declared._replace(t0=0.0)
        self.schedule = Schedule.of(declared, data, self.system.free.device, tracers.measured)
        self.settings, self.wanted, self._tracers = settings, engine, tracers
        self._torch: TorchEngine | None = None
        if declared.algebraic and not tracers.used:
            check_index(self.system, self._probe())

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
            self._torch = TorchEngine(self.system, self._probe())
            if reason:
                step_aside(reason)
        return self._torch

    def _probe(self) -> Work:
        """The first experiment at the model's values."""
        free, first = self.system.free, self.schedule.numbers[:1]
        return Work(free.local(free.values()[None], first), first, self.schedule, self.settings)
