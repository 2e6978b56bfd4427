"""Stochastic volatility: the PF-GPO estimate beside SPSA's, and the posterior.

Runs on the euro's dollar rate of 2008 and 2009, or on a column of returns in percent from any CSV file.
"""

import argparse

import torch
from torch.distributions import Normal

import torchsysid as sysid

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("csv", nargs="?", help="a file with one row a day, oldest first")
parser.add_argument("--column", default="log_return_pct", help="its column of returns")
arguments = parser.parse_args()


class Volatility(sysid.StateSpace):
    """The state is the log of the day's variance, relative to beta squared."""

    outputs = (arguments.column,)

    def __init__(self):
        super().__init__()
        self.phi = sysid.Parameter(bounds=(0, 0.999))
        self.sigma = sysid.Parameter(bounds=(0.01, 1))
        self.beta = sysid.Parameter(bounds=(0.05, 10))

    def initial(self):
        return Normal(0.0, self.sigma / torch.sqrt(1 - self.phi**2))

    def transition(self, t, x):
        return Normal(self.phi * x, self.sigma)

    def observe(self, t, x):
        return Normal(0.0, self.beta * torch.exp(x / 2))


data = sysid.read_csv(arguments.csv, time=None) if arguments.csv else sysid.datasets.euro_dollar()

for method in ("spsa", "gpo"):
    model = Volatility()
    result = sysid.fit(model, data, method=method, max_evaluations=100, seed=0)
    print(f"{method.upper()} with 100 filter runs\n{result}\n")
result.plot().savefig("volatility.png", dpi=150)

# The model holds GPO's estimate. The sampler is exact with any number of particles, so few will do.
posterior = sysid.sample_posterior(model, data, refit=False, particles=200, seed=0)
print(posterior)
posterior.plot().savefig("volatility_posterior.png", dpi=150)
print("Saved the plots as volatility.png and volatility_posterior.png")
