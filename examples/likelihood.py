"""Lynx and hare with log-normal errors: a distribution from observe() means maximum likelihood."""

import torch
from torch.distributions import LogNormal

import torchsysid as sysid


class LogNormalLynxHare(sysid.ODE):
    states = ("hare", "lynx")
    t0 = 1900

    def __init__(self):
        super().__init__()
        self.growth = sysid.Parameter(bounds=(0.05, 5))
        self.predation = sysid.Parameter(bounds=(1e-3, 1))
        self.death = sysid.Parameter(bounds=(0.05, 5))
        self.uptake = sysid.Parameter(bounds=(1e-3, 1))
        self.x0 = sysid.Parameter([30, 4], bounds=(1, 100))
        self.sigma = sysid.Parameter([1, 1], bounds=(0.01, 10))

    def initial(self):
        return self.x0

    def forward(self, t, x):
        hare, lynx = x
        return x * torch.stack([self.growth - self.predation * lynx, self.uptake * hare - self.death])

    def observe(self, t, x):
        return LogNormal(x.log(), self.sigma)


print(sysid.fit(LogNormalLynxHare(), sysid.datasets.lynx_hare(), seed=0))
