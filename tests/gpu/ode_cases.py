"""Small problems that between them reach every part of the steppers. Run as a script, it uses the simulator."""

import numpy as np
import torch

import torchsysid as sysid
from torchsysid.ode import launch


class Dosed(sysid.ODE):
    states, outputs, inputs, interpolate, impulses = ("a", "c"), ("c",), ("flow",), "linear", {"dose": "a"}

    def __init__(self):
        super().__init__()
        self.k = sysid.Parameter([1.0, 0.3], bounds=(0.1, 3))

    def initial(self, u):
        return torch.stack([self.k[0], u[0]])

    def forward(self, t, x, u):
        pulse = torch.where((t > 0.7) & (t < 0.75), 2.0, 0.0)
        return torch.stack([pulse - self.k[0] * x[0], self.k[0] * x[0] - self.k[1] * torch.sin(x[1]) + u[0]])


class Constrained(sysid.ODE):
    states, algebraic = ("a", "c"), ("c",)

    def __init__(self):
        super().__init__()
        self.k = sysid.Parameter([1.0, 0.3], bounds=(0.1, 3))

    def initial(self):
        return torch.ones(2)

    def forward(self, t, x):
        return torch.stack([-self.k[0] * x[1], x[1] + self.k[1] * x[1] ** 3 - x[0] * torch.exp(-0.1 * t)])


CASES = {"explicit": Dosed, "implicit": Constrained}
DATA = {
    "t": [0, 0.5, 1, 2],
    "a": [1, 0.7, np.nan, 0.2],
    "c": [0.1, 0.5, 0.9, 1],
    "flow": [0, 1, 0.5, 0],
    "dose": [0, 0, 2, 0],
}


def problem_of(name, device="cpu", **options):
    return sysid.Problem(CASES[name]().to(device), sysid.Data(DATA), **options)


def candidates(count):
    return 0.1 + 2 * torch.rand(count, 2, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def in_simulator(program, constants, tensors, settings, stops):
    from numba import cuda

    from torchsysid.ode.cuda import kernel_of

    count, width = tensors[-2].shape
    arrays = [tensor.numpy().reshape(-1) for tensor in (constants, *tensors)]
    cuda.jit(kernel_of(program))[1, count + 1](count, width, *settings, *arrays)


if __name__ == "__main__":
    objectives = [problem_of(name, rtol=1e-7).objective() for name in CASES]
    on_cpu = [objective.expansion(candidates(2)) for objective in objectives]
    launch._launch_on_cpu = in_simulator
    for objective, expected in zip(objectives, on_cpu, strict=True):
        assert not expected.status.any()
        torch.testing.assert_close(objective.expansion(candidates(2)), expected, rtol=1e-5, atol=1e-7)
    print("the simulator agrees")
