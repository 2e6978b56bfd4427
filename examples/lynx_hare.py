"""Fit a predator-prey model to the Hudson's Bay Company's pelt counts, from bounds alone."""

import torch

import torchsysid as sysid


class LynxHare(sysid.ODE):
    states = ("hare", "lynx")
    t0 = 1900

    def __init__(self):
        super().__init__()
        self.growth = sysid.Parameter(bounds=(0.05, 5))
        self.predation = sysid.Parameter(bounds=(1e-3, 1))
        self.death = sysid.Parameter(bounds=(0.05, 5))
        self.uptake = sysid.Parameter(bounds=(1e-3, 1))
        self.x0 = sysid.Parameter([30, 4], bounds=(1, 100))

    def initial(self):
        return self.x0

    def forward(self, t, x):
        hare, lynx = x
        dhare = hare * (self.growth - self.predation * lynx)
        dlynx = lynx * (self.uptake * hare - self.death)
        return torch.stack([dhare, dlynx])


result = sysid.fit(LynxHare(), sysid.datasets.lynx_hare(), seed=0)
print(result)
print(f"SSE: {result.loss:.3f}")
result.plot().savefig("lynx_hare.png", dpi=150)
print("Saved the plot as lynx_hare.png")
