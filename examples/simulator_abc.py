"""A model that can only be simulated, fitted by approximate Bayesian computation (ABC).

The measurement noise is alpha-stable: easy to draw, but its density has no formula. So each particle
simulates a measurement of its own and keeps it in the state. ``observe`` is then only a kernel that scores
how close that came to the real one, and the ordinary particle filter does the rest.
"""

import math

import torch
from torch.distributions import Exponential, Normal, Uniform

import torchsysid as sysid

WIDTH = 0.15  # of the kernel: a narrower one loses less information and needs more particles


def stable_noise(alpha):
    """A symmetric alpha-stable draw, by the method of Chambers, Mallows and Stuck."""
    angle, wait = Uniform(-math.pi / 2, math.pi / 2).sample(), Exponential(1.0).sample()
    tail = (torch.cos((1 - alpha) * angle) / wait) ** (1 / alpha - 1)
    return torch.sin(alpha * angle) / torch.cos(angle) ** (1 / alpha) * tail


class HeavyTails(sysid.StateSpace):
    """Measurements are compared through their arctangent, so that particles can come close to an outlier."""

    states = ("signal", "simulated")
    outputs = ("y",)

    def __init__(self, phi=None, alpha=None):
        super().__init__()
        self.phi = sysid.Parameter(phi, bounds=(0, 0.99))
        self.alpha = sysid.Parameter(alpha, bounds=(0.6, 2))

    def initial(self):
        return self.measured(Normal(0.0, 0.3 / torch.sqrt(1 - self.phi**2)).sample())

    def transition(self, t, x):
        return self.measured(Normal(self.phi * x[0], 0.3).sample())

    def measured(self, signal):
        return torch.stack([signal, torch.atan(signal + 0.3 * stable_noise(self.alpha))])

    def observe(self, t, x):
        return Normal(x[1], WIDTH)


# Real measurements would get the same treatment: the arctangent, plus normal noise of sd WIDTH. Blurring
# the data with the kernel makes the approximate model the true one, which removes ABC's bias.
record = sysid.simulate(HeavyTails(phi=0.85, alpha=1.3), range(200), seed=0)

result = sysid.fit(HeavyTails(), sysid.Data(record[["t", "y"]]), seed=0)
print(result)
print("The record was simulated with phi = 0.85 and alpha = 1.3")
