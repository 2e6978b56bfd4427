"""A noisy record of the Lorenz system, fitted from wide bounds with no option set. It is simulated."""

import numpy as np
import torch

import torchsysid as sysid


class Lorenz(sysid.ODE):
    states = ("x", "y", "z")

    def __init__(self, sigma=None, rho=None, beta=None, start=None):
        super().__init__()
        self.sigma = sysid.Parameter(sigma, bounds=(1, 50))
        self.rho = sysid.Parameter(rho, bounds=(1, 100))
        self.beta = sysid.Parameter(beta, bounds=(0.1, 10))
        self.start = sysid.Parameter(start, bounds=([-30, -30, 0], [30, 30, 60]))

    def initial(self):
        return self.start

    def forward(self, t, state):
        x, y, z = state
        return torch.stack([self.sigma * (y - x), x * (self.rho - z) - y, x * y - self.beta * z])


table = sysid.simulate(Lorenz(10, 28, 8 / 3, [-8, 7, 27]), np.linspace(0, 10, 201))
noise = np.random.default_rng(0).standard_normal((201, 3))
table[["x", "y", "z"]] += noise

print(sysid.fit(Lorenz(), sysid.Data(table), seed=0))
print(f"The truth: 10, 28, 8/3 from (-8, 7, 27), with an SSE of {(noise**2).sum():.1f}")
