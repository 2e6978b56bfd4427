"""Small models from functions, for tests."""

import numpy as np
import torch

import torchsysid as sysid

ENGINES = ("compiled", "torch")


def ode(rate, start, k=(1.0,), bounds=(-100, 100), observe=None, **attributes):
    """A model with the vector parameter ``k``. ``rate(k, t, x)`` and ``start(k)`` also get ``u`` if there is one."""
    first = start if callable(start) else lambda k, *u: torch.tensor(start, dtype=torch.float64)
    count = len(attributes.get("states") or start)

    class Model(sysid.ODE):
        states, t0 = ("x", "y", "z")[:count], 0

        def __init__(self):
            super().__init__()
            self.k = sysid.Parameter(k, bounds=bounds)

        def initial(self, *u):
            return first(self.k, *u)

        def forward(self, t, x, *u):
            return rate(self.k, t, x, *u)

    if observe:
        Model.observe = lambda self, *args: observe(self.k, *args)
    for name, value in attributes.items():
        setattr(Model, name, value)
    return Model()


def zeros(times, *columns, **more):
    """Data that are all zero, so that the loss is the sum of the squared outputs."""
    return sysid.Data({"t": times, **{name: np.zeros(len(times)) for name in columns or "x"}, **more})


def loss_and_gradient(problem):
    loss = problem.closure()()
    return loss.item(), torch.cat([p.grad.reshape(-1) for p in problem.free.tensors]).numpy()


def exact(loss, k):
    """A closed form's value and gradient."""
    k = torch.tensor(k, dtype=torch.float64, requires_grad=True)
    value = loss(k)
    return value.item(), torch.autograd.grad(value, k)[0].numpy()
