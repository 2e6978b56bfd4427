"""What users write in their functions, compiled or handed over."""

import math
import warnings

import numpy as np
import pytest
import torch
import torchdiffeq
from torch import nn

import torchsysid as sysid
from tests.odeint.comparing import assert_close, compiled, noise, tensor, times
from torchsysid.compiler.errors import NotCompiledWarning
from torchsysid.ode.dropin import sites

quietly = pytest.mark.filterwarnings("ignore::torchsysid.compiler.errors.NotCompiledWarning")
SCALE = 1.0


def circle(w, t):
    return torch.stack([torch.cos(w * t), torch.sin(w * t)], 1)


@quietly
@pytest.mark.parametrize("way", ["compiled", "rk4", "unsupported", "late branch"])
def test_a_tensor_literal_keeps_its_gradient(way):
    w, t = tensor(1.5), times()

    def func(t, y):
        if way == "unsupported":
            y = y + 0 * y.sort().values
        if way == "late branch" and (t + 0 * y.median()) < 0.5:
            return w * torch.stack([-y[1], y[0]])
        return torch.tensor([-w * y[1], w * y[0]])

    fixed = {"method": "rk4", "options": {"step_size": 0.02}} if way == "rk4" else {}
    assert_close(sysid.odeint(func, tensor([1.0, 0.0]), t, **fixed), circle(w, t), [w])


def test_writes_into_a_float32_buffer_are_kept_in_float64():
    w, t = tensor(1.5), times()

    def func(t, y):
        dy = torch.zeros(2)
        dy[0], dy[1] = -w * y[1], w * y[0]
        return dy

    with compiled():
        assert_close(
            sysid.odeint(func, tensor([1.0, 0.0]), t, rtol=1e-12, atol=1e-13), circle(w, t), [w], 1e-10
        )


@quietly
@pytest.mark.filterwarnings("ignore:__array_wrap__")
@pytest.mark.parametrize(
    "sine",
    [
        math.sin,
        np.sin,
        lambda t: math.sin(t.item()),
        lambda t: np.sin(t.numpy()),
        lambda t: math.sin(t.tolist()),
    ],
)
def test_the_time_as_a_plain_number_is_not_frozen(sine):
    k, t = tensor(0.8), times(2.5, start=0.5)
    ours = sysid.odeint(lambda t, y: k * y * float(sine(t)), tensor(1.0), t)
    assert_close(ours, torch.exp(k * (torch.cos(t[0]) - torch.cos(t))), [k])


@quietly
@pytest.mark.parametrize("method", [None, "rk4"])
@pytest.mark.parametrize("number", [math.exp, lambda k: math.exp(k.item()), lambda k: math.exp(k.tolist())])
def test_a_parameter_as_a_plain_number_gives_values_and_no_wrong_gradient(number, method):
    k, t = tensor(-1.0), times()
    y = sysid.odeint(lambda t, y: -number(k) * y, tensor(1.0, False), t, method=method)
    torch.testing.assert_close(y, torch.exp(-k.exp() * t), rtol=1e-4, atol=0)
    with pytest.raises(RuntimeError, match=r"plain numbers.*test_odeint_tracing.py, line"):
        y.sum().backward()


def test_every_change_counts_at_once_and_compiles_nothing(monkeypatch):
    class Decay(nn.Module):
        def __init__(self):
            super().__init__()
            self.k, self.number, self.array, self.calls = nn.Parameter(tensor(0.1)), 1.0, np.ones(1), 0
            self.register_buffer("buffer", torch.ones(()))

        def forward(self, t, y):
            self.calls += 1
            return -self.k * self.number * self.buffer * torch.from_numpy(self.array) * SCALE * y

    def rate():
        with compiled():
            return -math.log(sysid.odeint(model, tensor([1.0]), times(1.0))[-1].item())

    model = Decay()
    assert rate() == pytest.approx(0.1, rel=1e-5)
    compiles = sites._field.cache_info().misses
    changes = [
        lambda: model.k.data.mul_(2),
        lambda: setattr(model, "number", 2.0),
        lambda: model.buffer.mul_(2),
        lambda: model.array.fill(2),
        lambda: monkeypatch.setitem(globals(), "SCALE", 2.0),
        lambda: setattr(model, "k", nn.Parameter(tensor(0.4))),
    ]
    for count, change in enumerate(changes, 1):
        change()
        assert rate() == pytest.approx(0.1 * 2**count, rel=1e-5)
    assert sites._field.cache_info().misses == compiles


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, grad):
        return -grad


def without_gradient(k):
    with torch.no_grad():
        return k * 1


def slope(k):
    with torch.enable_grad():
        x = torch.ones_like(k, requires_grad=True)
        return torch.autograd.grad(k * x * x, x, create_graph=True)[0]


@pytest.mark.parametrize(
    "other",
    [
        torch.detach,
        lambda k: k.data,
        Reversed.apply,
        without_gradient,
        slope,
        torch.func.grad(torch.sin),
        torch.special.i0,
    ],
)
def test_what_does_not_compile_is_torchdiffeqs_with_one_warning(other):
    class Model(nn.Module):
        def forward(self, t, y):
            return -k * other(k) * y

    k, model = tensor(0.7), Model()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        ours = [sysid.odeint(model, tensor(1.0), times()) for _ in range(2)]
    assert [(warning.category, warning.filename) for warning in caught] == [(NotCompiledWarning, __file__)]
    assert_close(ours[1], torchdiffeq.odeint(model, tensor(1.0), times()), [k], 1e-12)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_keeps_its_gradient():
    layer = nn.Linear(2, 2).double()
    traced = torch.jit.trace(layer, noise(2))
    with pytest.warns(NotCompiledWarning, match="TorchScript"):
        ours = sysid.odeint(lambda t, y: traced(y), noise(2), times())
    assert_close(ours, torchdiffeq.odeint(lambda t, y: layer(y), noise(2), times()), [layer.weight])


@quietly
def test_a_buffer_that_the_function_keeps_may_be_written_again():
    buffer = torch.zeros(2, dtype=torch.float64)

    def func(t, y):
        buffer[0], buffer[1] = -y[1], y[0]
        return buffer.clone()

    for _ in range(2):
        assert_close(sysid.odeint(func, tensor([1.0, 0.0], False), times()), circle(1, times()), [])


@quietly
@pytest.mark.parametrize("other", [torch.ones_like, lambda y: y.sort().values * 0 + 1])
def test_a_module_may_keep_what_it_computed(other):
    class Lazy(nn.Module):
        def forward(self, t, y):
            if self.rate is None:
                self.rate = raw.exp()
            return -self.rate * y * other(y) * factor

    raw, model = tensor(0.2), Lazy()
    for factor in (1.0, 2.0):
        model.rate = None
        assert_close(
            sysid.odeint(model, tensor(1.0), times()), torch.exp(-raw.exp() * factor * times()), [raw]
        )


def test_a_module_under_torch_compile_is_traced_as_written(monkeypatch):
    # torch.compile turns the checks of distributions off for the whole process. This puts them back.
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", True)
    layer = nn.Linear(2, 2).double()
    wrapped = torch.compile(layer, backend="eager")
    for _ in range(2):
        with compiled():
            ours = sysid.odeint(lambda t, y: wrapped(y), noise(2), times())
        assert_close(ours, torchdiffeq.odeint(lambda t, y: layer(y), noise(2), times()), [layer.weight])


@quietly
def test_the_function_may_itself_call_odeint():
    def func(t, y):
        return -sysid.odeint(lambda s, z: -k * z, y, times(1.0, 2))[-1]

    k, t = tensor(0.5), times(0.2, 2)
    assert_close(sysid.odeint(func, tensor(1.0), t, rtol=1e-6), torch.exp(-t * torch.exp(-k)), [k])


def test_a_number_drawn_in_python_is_not_frozen():
    rng = np.random.default_rng(0)
    with pytest.warns(NotCompiledWarning, match="changes from one call"):
        y = sysid.odeint(lambda t, y: 0 * y + rng.normal(), tensor(0.0), times(), rtol=1.0, atol=0.1)
    assert y.diff().std() > 1e-3


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "arguments",
    [
        {"method": "euler"},
        {"method": "rk4", "options": {"step_size": 0.3}},
        {"options": {"norm": lambda x: x.abs().max()}},
        {"options": {"min_step": 0.5}},
    ],
)
def test_other_methods_and_options_give_torchdiffeqs_answer(arguments):
    k = tensor(0.7)
    ours, theirs = (
        f(lambda t, y: -k * y, noise(2), times(), **arguments) for f in (sysid.odeint, torchdiffeq.odeint)
    )
    assert_close(ours, theirs, [k], 0)


@pytest.mark.filterwarnings("error")
def test_a_large_network_goes_to_torchdiffeq_quietly():
    net = nn.Sequential(nn.Linear(2, 200), nn.Tanh(), nn.Linear(200, 200), nn.Tanh(), nn.Linear(200, 2))
    y0 = noise(4, 2).float()
    ours, theirs = (
        f(lambda t, y: net(y), y0, times(), rtol=1e-4) for f in (sysid.odeint, torchdiffeq.odeint)
    )
    assert_close(ours, theirs, list(net.parameters()), 0)


def test_events_and_callbacks_work():
    moment, _ = sysid.odeint(lambda t, y: -y, tensor(1.0), times(1.0, 2), event_fn=lambda t, y: y - 0.5)
    assert moment.item() == pytest.approx(math.log(2), rel=1e-6)

    def func(t, y):
        return -y

    seen = []
    func.callback_accept_step = lambda t, y, step: seen.append(step.item())
    sysid.odeint(func, tensor(1.0), times())
    assert sum(seen) >= 2


def test_second_derivatives():
    def derivatives(solution):
        raw = tensor([0.3, 1.2])
        loss = solution(raw, raw[0].exp()).square().sum()
        (first,) = torch.autograd.grad(loss, raw, create_graph=True)
        return first, torch.autograd.grad(first.square().sum(), raw)[0]

    t = times()
    ours = derivatives(lambda raw, k: sysid.odeint(lambda t, y: -k * raw[1] * y, raw[1], t))
    exact = derivatives(lambda raw, k: raw[1] * torch.exp(-k * raw[1] * t))
    torch.testing.assert_close(ours, exact, rtol=1e-5, atol=0)


def test_second_derivatives_are_refused_where_they_would_be_wrong():
    k, factor = tensor(0.7), 1.0
    y = sysid.odeint(lambda t, y: -factor * k * y, tensor(1.0), times())
    factor = 2.0
    with pytest.raises(RuntimeError, match="has changed"):
        torch.autograd.grad(y.sum(), k, create_graph=True)
    y = sysid.odeint(lambda t, y: (t < k) * y, tensor(1.0), times())
    with pytest.raises(RuntimeError, match="jumps"):
        torch.autograd.grad(y.sum(), k, create_graph=True)


def test_torch_func_and_batched_gradients():
    k, t = tensor(0.7, False), times()
    exact = -t * torch.exp(-k * t)

    def solution(k, **arguments):
        return sysid.odeint(lambda t, y: -k * y, torch.ones_like(k), t, **arguments)

    fixed = {"method": "rk4", "options": {"step_size": 0.05}}
    torch.testing.assert_close(torch.func.jacrev(lambda k: solution(k, **fixed))(k), exact)
    torch.testing.assert_close(torch.autograd.functional.jacobian(solution, k), exact, rtol=1e-5, atol=0)
    batched = torch.autograd.functional.jacobian(solution, k, vectorize=True)
    torch.testing.assert_close(batched, exact, rtol=1e-5, atol=0)
