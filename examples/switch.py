"""An epidemic whose contact rate drops on an unknown day. The data are simulated."""

import numpy as np
import torch

import torchsysid as sysid


class Lockdown(sysid.ODE):
    states = ("susceptible", "infected")
    outputs = ("infected",)

    def __init__(self, before=None, after=None, day=None):
        super().__init__()
        self.before = sysid.Parameter(before, bounds=(0.05, 1))
        self.after = sysid.Parameter(after, bounds=(0.01, 1))
        self.day = sysid.Parameter(day, bounds=(1, 60))

    def initial(self):
        return torch.tensor([9990.0, 10.0])

    def forward(self, t, x):
        susceptible, infected = x
        contact = torch.where(t < self.day, self.before, self.after)  # a Python `if` works too
        new = contact * susceptible * infected / 10_000
        return torch.stack([-new, new - infected / 7])


days = np.arange(61)
exact = sysid.simulate(Lockdown(0.4, 0.1, 18.5), days)
data = sysid.Data({"t": days, "infected": exact["infected"] + np.random.default_rng(0).normal(0, 15, 61)})

print(sysid.fit(Lockdown(), data, seed=0))
print("The truth: before 0.4, after 0.1, day 18.5")
