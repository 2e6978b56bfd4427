"""Robertson's stiff reactions as a DAE, over ten decades of time. The data are simulated."""

import numpy as np
import torch

import torchsysid as sysid


class Robertson(sysid.ODE):
    states = ("A", "B", "C")
    algebraic = ("C",)  # its entry of forward() is held at zero
    t0 = 0

    def __init__(self, rates=None):
        super().__init__()
        self.k = sysid.Parameter(rates, bounds=([1e-4, 1e2, 1e5], [1, 1e6, 1e9]))

    def initial(self):
        return torch.tensor([1.0, 0.0, 0.0])

    def forward(self, t, x):
        (k1, k2, k3), (a, b, c) = self.k, x
        net = k1 * a - k2 * b * c
        return torch.stack([-net, net - k3 * b**2, a + b + c - 1])


rng = np.random.default_rng(0)
sd = {"A": 0.01, "B": 5e-7, "C": 0.01}  # B is never more than 4e-5, so it needs a weight of its own
t = np.geomspace(1e-4, 1e6, 31)
exact = sysid.simulate(Robertson([0.04, 1e4, 3e7]), t)
data = sysid.Data({"t": t} | {name: exact[name] + rng.normal(0, sd[name], len(t)) for name in sd}, sd=sd)

print(sysid.fit(Robertson(), data, seed=0))
print("The truth: 0.04, 1e4, 3e7")
