"""What the tests of odeint share."""

import contextlib
import warnings
from unittest import mock

import torch
import torchdiffeq

import torchsysid as sysid
from torchsysid.ode.dropin import request, sites


def tensor(values, grad=True):
    return torch.tensor(values, dtype=torch.float64, requires_grad=grad)


def times(end=2.0, count=6, start=0.0):
    return torch.linspace(start, end, count, dtype=torch.float64)


def noise(*shape, seed=0, grad=False):
    """Uniform from 0.5 to 1.5."""
    generator = torch.Generator().manual_seed(seed)
    return (0.5 + torch.rand(shape, dtype=torch.float64, generator=generator)).requires_grad_(grad)


@contextlib.contextmanager
def compiled():
    """Fails on a warning, and on any call that is handed over."""
    refusal = AssertionError("the call was handed over")
    with mock.patch("torchsysid.ode.dropin.api.hand_over", side_effect=refusal), warnings.catch_warnings():
        warnings.simplefilter("error")
        yield


def with_gradients(solution, inputs):
    """The parts of a solution, followed by the gradients of an arbitrary sum of them."""
    parts = solution if isinstance(solution, tuple) else (solution,)
    loss = sum((part * (noise(*part.shape, seed=9) - 0.8).to(part)).sum() for part in parts)
    return [*parts, *(torch.autograd.grad(loss, inputs, materialize_grads=True) if inputs else ())]


def assert_close(ours, truth, inputs, tolerance=2e-5):
    """Values and gradients agree, each relative to its tensor's largest entry."""
    for mine, true in zip(with_gradients(ours, inputs), with_gradients(truth, inputs), strict=True):
        torch.testing.assert_close(mine, true, rtol=0, atol=tolerance * true.abs().max().item() + 1e-12)


def assert_like_torchdiffeq(func, y0, t, inputs, tolerance=2e-5, **arguments):
    """The compiled solve at its default tolerances agrees with a tight one by torchdiffeq."""
    with compiled():
        ours = sysid.odeint(func, y0, t, **arguments)
    assert_close(ours, torchdiffeq.odeint(func, y0, t, rtol=1e-9, atol=1e-11), inputs, tolerance)


def members(func, y0):
    """How many lanes the call is split into."""
    asked = request.read(func, y0, times(), 1e-7, 1e-9, None, None)
    return sites.traced(func, asked, isinstance(y0, tuple)).field.count
