"""Estimate the parameters of dynamic systems from measurements."""

from torchsysid import datasets, optim
from torchsysid.core.parameter import Parameter
from torchsysid.data import Data, read_csv

__all__ = ["Data", "Parameter", "datasets", "optim", "read_csv"]
