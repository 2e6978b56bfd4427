"""Search a rugged loss with a large population: on the GPU where there is one, and on the CPU otherwise."""

import numpy as np
import torch

import torchsysid as sysid

device = "cuda" if torch.cuda.is_available() else "cpu"
population = 200_000 if device == "cuda" else 5_000


class Pendulum(sysid.ODE):
    states = ("angle", "speed")
    outputs = ("angle",)

    def __init__(self, values=(None, None, None, None)):
        super().__init__()
        self.stiffness = sysid.Parameter(values[0], bounds=(0.5, 20))
        self.friction = sysid.Parameter(values[1], bounds=(0, 1))
        self.drive = sysid.Parameter(values[2], bounds=(0, 3))
        self.frequency = sysid.Parameter(values[3], bounds=(0.2, 5))

    def initial(self):
        return torch.tensor([1.0, 0.0])

    def forward(self, t, x):
        angle, speed = x
        push = self.drive * torch.sin(self.frequency * t)
        return torch.stack([speed, push - self.stiffness * torch.sin(angle) - self.friction * speed])


truth = (9.0, 0.15, 1.2, 1.7)
record = sysid.simulate(Pendulum(truth), np.linspace(0, 20, 101))
record["angle"] += np.random.default_rng(0).normal(0, 0.02, len(record))

model = Pendulum().to(device)  # the only line that the GPU needs
problem = sysid.Problem(model, sysid.Data(record), rtol=1e-6)
optimizer = sysid.optim.AdaptiveRandomSearch(model.parameters(), directions=population, seed=0)
for step in range(12):
    print(f"step {step}: SSE {optimizer.step(problem.closure()):.4f}")
print(f"On {device}:", {name: round(p.item(), 3) for name, p in model.named_parameters()}, "truth:", truth)
