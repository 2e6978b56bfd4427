"""`odeint`, forward and backward"""

from __future__ import annotations

import copy
from functools import partial

import torch
import torchdiffeq
from torch import nn

import torchsysid as sysid
from benchmarks.harness import Row, accuracies, empty_cache, side_by_side, timed

#: torchdiffeq's defaults.
RTOL, ATOL = 1e-7, 1e-9


class LotkaVolterra(nn.Module):
    def __init__(self):
        super().__init__()
        self.rates = nn.Parameter(torch.tensor([1.5, 1.0, 3.0, 1.0]))

    def forward(self, t, y):
        (a, b, c, d), (prey, predators) = self.rates, y.unbind(-1)
        return torch.stack([prey * (a - b * predators), predators * (d * prey - c)], -1)


class Epidemic(nn.Module):
    """SEIR with a seasonal contact rate and waning immunity."""

    def __init__(self):
        super().__init__()
        self.log_rates = nn.Parameter(torch.tensor([3.0, 2.0, 1.0, 0.1]).log())

    def forward(self, t, y):
        (contact, onset, recovery, waning), (s, e, i, r) = self.log_rates.exp(), y
        new = contact * (1 + 0.2 * torch.sin(t)) * s * i
        return torch.stack(
            [waning * r - new, new - onset * e, onset * e - recovery * i, recovery * i - waning * r]
        )


class Chain(nn.Module):
    """Ten damped pendulums, each tied to the next by a spring."""

    def __init__(self):
        super().__init__()
        self.gravity = nn.Parameter(torch.linspace(1, 2, 10))
        self.spring, self.damping = nn.Parameter(torch.tensor(0.5)), nn.Parameter(torch.tensor(0.1))

    def forward(self, t, y):
        angle, speed = y.chunk(2)
        pull = angle.roll(1) - 2 * angle + angle.roll(-1)
        return torch.cat([speed, self.spring * pull - self.gravity * angle.sin() - self.damping * speed])


class Hybrid(LotkaVolterra):
    """The same, with a network for what the equations miss."""

    def __init__(self, width):
        super().__init__()
        with torch.random.fork_rng():
            torch.manual_seed(0)
            self.net = nn.Sequential(
                nn.Linear(2, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 2)
            )

    def forward(self, t, y):
        return super().forward(t, y) + 0.1 * y * self.net(y)


def torchode_solver(model):
    """As ``odeint``. The controller's steps are kept out of the gradient, which is faster."""
    import torchode

    term = torchode.ODETerm(model)

    def solve(_, y0, t, rtol, atol):
        controller = torchode.IntegralController(atol=atol, rtol=rtol, term=term)
        solver = torchode.AutoDiffAdjoint(
            torchode.Tsit5(term), controller, backprop_through_step_size_control=False
        )
        return solver.solve(torchode.InitialValueProblem(y0=y0, t_eval=t.expand(len(y0), -1))).ys.transpose(
            0, 1
        )

    return solve


def gradient(odeint, model, y0, t, rtol=RTOL):
    """One step of training, without the update."""
    model.zero_grad()
    odeint(model, y0, t, rtol=rtol, atol=rtol * ATOL / RTOL).square().mean().backward()


def error(odeint, model, y0, t, truth, rtol=RTOL):
    gradient(odeint, model, y0, t, rtol)
    found = torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
    return found if truth is None else float((found - truth).norm() / truth.norm())


def compare(work, model, y0, target, peers=("torchdiffeq",), dtype=torch.float64, rtol=RTOL):
    """Both sides get the same tolerances. The errors are those of the gradient."""
    model, y0, t = model.to(dtype), y0.to(dtype), torch.linspace(0, 10, 21, dtype=dtype)
    truth = error(
        torchdiffeq.odeint, copy.deepcopy(model).double(), y0.double(), t.double(), None, rtol / 1e3
    )
    solvers = [torchdiffeq.odeint if peer == "torchdiffeq" else torchode_solver(model) for peer in peers]
    with empty_cache():
        first, our_error = timed(partial(error, sysid.odeint, model, y0, t, truth, rtol))
    calls = [partial(gradient, odeint, model, y0, t, rtol) for odeint in (sysid.odeint, *solvers)]
    ours, *theirs = side_by_side(*calls, seconds=3.0, rounds=5)
    best = theirs.index(min(theirs))
    note = accuracies(our_error, error(solvers[best], model, y0, t, truth, rtol), first)
    note += "".join(f"; {peer} takes {theirs[k] / ours:.0f}x" for k, peer in enumerate(peers) if k != best)
    return Row(work, peers[best], ours, theirs[best], target, note)


def run() -> list[Row]:
    start = torch.tensor([1.0, 2.0])
    starts = 1 + torch.rand(1000, 2, generator=torch.Generator().manual_seed(0))
    return [
        compare("Lotka-Volterra, 2 states", LotkaVolterra(), start, 50),
        compare("a seasonal epidemic, 4 states", Epidemic(), torch.tensor([0.99, 0, 0.01, 0]), 50),
        compare("a chain of pendulums, 20 states", Chain(), torch.linspace(1, 0, 20), 50),
        compare("Lotka-Volterra with a network of 114 weights", Hybrid(8), start, 10),
        compare("Lotka-Volterra with a network of 954 weights", Hybrid(28), start, 10),
        compare("a batch of 1,000 initial states", LotkaVolterra(), starts, 10, ("torchdiffeq", "torchode")),
        compare(
            "a network of 100,000 weights, float32, 64 states, rtol 1e-5",
            Hybrid(314),
            starts[:64],
            0.9,
            dtype=torch.float32,
            rtol=1e-5,
        ),
    ]
