"""Repeated oral doses in six subjects, each with a clearance of their own. The data are simulated."""

import numpy as np
import torch

import torchsysid as sysid


class OralDoses(sysid.ODE):
    states = ("gut", "body")
    outputs = ("conc",)
    inputs = ("weight",)  # constant in each subject: a covariate
    impulses = {"dose": "gut"}

    def __init__(self, subjects):
        super().__init__()
        self.absorption = sysid.Parameter(bounds=(0.3, 10))  # 1/h
        self.volume = sysid.Parameter(bounds=(0.1, 2))  # L/kg
        self.clearance = sysid.Parameter(bounds=(0.5, 10), per_experiment=subjects)  # L/h

    def initial(self, u):
        return torch.zeros(2)

    def forward(self, t, x, u):
        absorbed = self.absorption * x[0]
        return torch.stack([-absorbed, absorbed - self.clearance * self.observe(t, x, u)[0]])

    def observe(self, t, x, u):
        return x[1:] / (self.volume * u[0])


rng = np.random.default_rng(0)
hours = np.array([0, 0.5, 1, 2, 4, 8, 12, 13, 16, 24, 25, 28, 36])
table = {
    "experiment": np.repeat(list("ABCDEF"), len(hours)),
    "t": np.tile(hours, 6),
    "dose": np.tile(np.where(np.isin(hours, [0, 12, 24]), 300, np.nan), 6),
    "weight": np.repeat(rng.uniform(55, 95, 6), len(hours)),
}
design = sysid.Data(table)
truth = OralDoses(design.experiments)
clearances = torch.tensor([2.0, 2.5, 3.0, 3.5, 4.0, 5.0])
truth.load_state_dict({"absorption": torch.tensor(1.5), "volume": torch.tensor(0.5), "clearance": clearances})
table["conc"] = sysid.simulate(truth, design)["conc"] + rng.normal(0, 0.2, len(design))

data = sysid.Data(table)
result = sysid.fit(OralDoses(data.experiments), data, seed=0)
print(result)
print("The truth: absorption 1.5, volume 0.5, clearances", clearances.tolist())
