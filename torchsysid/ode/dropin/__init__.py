"""A compiled replacement for ``torchdiffeq.odeint``."""

from torchsysid.ode.dropin.api import odeint
from torchsysid.ode.dropin.forward import SolveError

__all__ = ["SolveError", "odeint"]
