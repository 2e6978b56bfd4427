"""Plan a heater's next experiment from a step test, and see the errors shrink. The data are simulated."""

import numpy as np
import torch

import torchsysid as sysid


class Heater(sysid.ODE):
    states = ("element", "sensor")  # K above the room
    outputs = ("sensor",)
    inputs = ("power",)

    def __init__(self, gain=None, cooling=None, lag=None):
        super().__init__()
        self.gain = sysid.Parameter(gain, bounds=(1e-4, 1))  # K/s for each percent of power
        self.cooling = sysid.Parameter(cooling, bounds=(50, 5000))  # s
        self.lag = sysid.Parameter(lag, bounds=(0.5, 50))  # s

    def initial(self, u):
        return torch.zeros(2)

    def forward(self, t, x, u):
        element, sensor = x
        return torch.stack([self.gain * u[0] - element / self.cooling, (element - sensor) / self.lag])


rng = np.random.default_rng(0)


def measure(plan):
    """Stands for the laboratory."""
    exact = sysid.simulate(Heater(0.005, 150, 15), plan)["sensor"]
    return sysid.Data(plan.to_frame().assign(sensor=exact + rng.normal(0, 0.5, len(plan))))


step = sysid.Data({"t": np.arange(0, 601, 10), "power": 80})
first = sysid.fit(Heater(), measure(step), seed=0)
print(first, end="\n\n")

design = sysid.design_experiment(first, inputs={"power": (0, 80)}, pieces=12, seed=0)
print(design)
print("Power, for 50 s each:", design.data.column("power")[:-1:5].round(), end="\n\n")

second = sysid.fit(Heater(), measure(design.data), seed=0)
print(second)
second.plot().savefig("input_design.png")
