"""Estimate the parameters of dynamic systems from measurements."""

from torchsysid import optim
from torchsysid.core.parameter import Parameter

__all__ = ["Parameter", "optim"]
