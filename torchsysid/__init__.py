"""Estimate the parameters of dynamic systems from measurements."""

from torchsysid import datasets, optim
from torchsysid.core.parameter import Parameter
from torchsysid.data import Data, read_csv
from torchsysid.estimation.fitting import fit
from torchsysid.estimation.posterior.result import Posterior
from torchsysid.estimation.posterior.sampling import sample_posterior
from torchsysid.estimation.problem import Problem
from torchsysid.estimation.result import Result
from torchsysid.estimation.simulation import simulate
from torchsysid.estimation.storage.saving import load
from torchsysid.estimation.uncertainty.design import design_experiment
from torchsysid.filtering.filtered import particle_filter
from torchsysid.models.ode import ODE
from torchsysid.models.state_space import StateSpace
from torchsysid.ode.dropin import odeint

__all__ = [
    "ODE",
    "Data",
    "Parameter",
    "Posterior",
    "Problem",
    "Result",
    "StateSpace",
    "datasets",
    "design_experiment",
    "fit",
    "load",
    "odeint",
    "optim",
    "particle_filter",
    "read_csv",
    "sample_posterior",
    "simulate",
]
