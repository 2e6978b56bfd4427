"""A heater driven by a measured input: fit one run, and predict another. The data are simulated."""

import numpy as np
import torch

import torchsysid as sysid


class Heater(sysid.ODE):
    states = ("element", "sensor")
    outputs = ("sensor",)  # the element's temperature is not measured
    inputs = ("power", "ambient")
    interpolate = {"power": "hold", "ambient": "linear"}

    def __init__(self, gain=None, cooling=None, lag=None):
        super().__init__()
        self.gain = sysid.Parameter(gain, bounds=(1e-4, 1))  # K/s for each percent of power
        self.cooling = sysid.Parameter(cooling, bounds=(50, 5000))  # s
        self.lag = sysid.Parameter(lag, bounds=(0.5, 50))  # s

    def initial(self, u):
        return torch.stack([u[1], u[1]])

    def forward(self, t, x, u):
        (element, sensor), (power, ambient) = x, u
        heating = self.gain * power + (ambient - element) / self.cooling
        return torch.stack([heating, (element - sensor) / self.lag])


rng = np.random.default_rng(0)
t = np.tile(np.arange(600), 2)
table = {
    "experiment": np.repeat(["train", "test"], 600),
    "t": t,
    "power": rng.choice([0, 40, 80], 20).repeat(60),
    "ambient": np.where(t % 100 == 0, 21 + t / 300, np.nan),  # read less often than the rest
}
exact = sysid.simulate(Heater(0.005, 150, 15), sysid.Data(table))
data = sysid.Data(table | {"sensor": exact["sensor"] + rng.normal(0, 0.1, len(t))})

result = sysid.fit(Heater(), data["train"], seed=0)
print(result)
print("The truth: gain 0.005, cooling 150, lag 15, noise 0.1")
print("RMSE on the other run:", result.rmse(data["test"]))
