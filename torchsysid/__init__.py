"""Estimate the parameters of dynamic systems from measurements."""

from torchsysid.core.parameter import Parameter

__all__ = ["Parameter"]
