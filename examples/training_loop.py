"""One training loop, run with Adam and then with the random search. The data are simulated."""

import torch
from torch import nn
from torchdiffeq import odeint

import torchsysid as sysid


class Pendulum(nn.Module):
    """An ordinary torchdiffeq model."""

    def __init__(self, stiffness, damping):
        super().__init__()
        self.stiffness = sysid.Parameter(stiffness, bounds=(0.1, 50))
        self.damping = sysid.Parameter(damping, bounds=(0, 2))

    def forward(self, t, y):
        angle, speed = y
        return torch.stack([speed, -self.stiffness * angle.sin() - self.damping * speed])


torch.manual_seed(0)
t, y0 = torch.linspace(0, 10, 60, dtype=torch.float64), torch.tensor([1.5, 0.0], dtype=torch.float64)
with torch.no_grad():
    measured = odeint(Pendulum(9.0, 0.3), y0, t)[:, 0] + 0.05 * torch.randn(len(t))


def train(model, optimizer, steps):
    def closure():
        optimizer.zero_grad()
        loss = (sysid.odeint(model, y0, t)[:, 0] - measured).square().mean()
        loss.backward()
        return loss

    for _ in range(steps):
        loss = optimizer.step(closure)
    name, stiffness, damping = type(optimizer).__name__, model.stiffness.item(), model.damping.item()
    print(f"{name:>20}: loss {loss.item():.4f} at stiffness {stiffness:.2f} and damping {damping:.2f}")


print("The truth is 9 and 0.3, and the noise alone gives a loss of about 0.0025.")
model = Pendulum(0.5, 0.1)
train(model, sysid.optim.bounded(torch.optim.Adam(model.parameters(), lr=0.02)), steps=400)
model = Pendulum(0.5, 0.1)
train(model, sysid.optim.AdaptiveRandomSearch(model.parameters(), seed=0), steps=40)
