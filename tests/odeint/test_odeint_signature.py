"""odeint takes what torchdiffeq takes, and gives what it gives."""

import copy
import functools
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torchdiffeq
from torch import nn

import torchsysid as sysid
from tests.odeint.comparing import assert_close, assert_like_torchdiffeq, compiled, noise, tensor, times
from torchsysid.ode.dropin import SolveError, sites


class Forced(nn.Module):
    def __init__(self):
        super().__init__()
        self.stiffness = nn.Parameter(tensor(2.0))
        self.rest = nn.Parameter(tensor([0.3, 1.2]))
        self.unused = nn.Parameter(tensor(1.0))

    def forward(self, t, y):
        damping, push = self.rest
        return torch.stack([y[1], push * torch.cos(2 * t) - self.stiffness * y[0].sin() - damping * y[1]])


def network(*widths):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        layers = [part for a, b in zip(widths, widths[1:]) for part in (nn.Linear(a, b), nn.Tanh())]  # noqa: B905, RUF007
    return nn.Sequential(*layers[:-1]).double()


@pytest.mark.parametrize("span", [(0.0, 3.0), (4.0, 1.0), (-2.0, -0.5), (1900.0, 1903.0)])
def test_gradients_reach_parameters_state_and_times(span):
    model, y0, t = Forced(), tensor([1.0, -0.5]), times(span[1], 7, span[0]).requires_grad_()
    assert_like_torchdiffeq(model, y0, t, [*model.parameters(), y0, t])


def test_decay_matches_its_closed_form_at_many_times():
    k, y0, t = tensor(0.7), tensor(2.0), times(5.0, 1000).requires_grad_()
    with compiled():
        ours = sysid.odeint(lambda t, y: -k * y, y0, t)
    assert_close(ours, y0 * torch.exp(-k * (t - t[0])), [k, y0, t], 1e-6)


def test_a_closure_may_hold_tensors_computed_from_each_other_and_the_state():
    raw, y0 = tensor([0.1, -0.4]), tensor([1.0, 2.0])

    def solve(odeint, **tolerances):
        rate = raw.exp()
        return odeint(lambda t, y: raw[0] * y0 - rate * y.flip(0) * y, y0, times(), **tolerances)

    with compiled():
        ours = solve(sysid.odeint)
    assert_close(ours, solve(torchdiffeq.odeint, rtol=1e-10), [raw, y0])


def test_partials_methods_and_callable_objects_compile():
    k, y0 = tensor(0.5), tensor([1.0])

    class Decay:
        __slots__ = ()

        def __call__(self, t, y, rate=k):
            return -rate * y

    for func in (Decay(), Decay().__call__, functools.partial(Decay(), rate=k)):
        with compiled():
            assert_close(sysid.odeint(func, y0, times()), y0 * torch.exp(-k * times()[:, None]), [k])


def test_a_tuple_state_keeps_its_shapes():
    k, y0 = tensor(0.5), (noise(2, 3, grad=True), tensor(1.0), noise(3, grad=True))
    assert_like_torchdiffeq(
        lambda t, y: (-k * y[0] * y[2], y[0].sum() - y[1], torch.sin(y[1]) - y[2]),
        y0,
        times(),
        [k, *y0],
        rtol=(1e-7, 1e-3, 1e-7),
        atol=(1e-9, 1e-9, 1e-9),
    )


def test_float32_goes_in_and_comes_out():
    wide = network(2, 16, 2)
    narrow, y0 = copy.deepcopy(wide).float(), noise(3, 2).float().requires_grad_()
    with compiled():
        ours = sysid.odeint(lambda t, y: narrow(y), y0, times().float())
    truth = torchdiffeq.odeint(lambda t, y: wide(y), y0.double(), times())
    assert ours.dtype == torch.float32
    assert_close(ours, truth.float(), [y0])


def test_a_network_of_a_thousand_weights_compiles():
    net, y0 = network(2, 29, 29, 2), noise(2, grad=True)
    assert_like_torchdiffeq(lambda t, y: net(y), y0, times(), [*net.parameters(), y0])


@pytest.mark.parametrize("rtol", [1e-4, 1e-7, 1e-11])
def test_the_error_follows_the_tolerance(rtol):
    w, t = tensor(3.0), times(10.0)
    with compiled():
        ours = sysid.odeint(
            lambda t, y: w * torch.stack([-y[1], y[0]]), tensor([1.0, 0.0]), t, rtol=rtol, atol=rtol / 100
        )
    assert_close(ours, torch.stack([torch.cos(w * t), torch.sin(w * t)], 1), [w], 30 * rtol)


@pytest.mark.parametrize(
    "arguments",
    [
        {"method": "dopri8"},
        {"method": "bosh3", "options": {"first_step": 0.1, "dtype": torch.float32}},
        {"options": {"jump_t": torch.tensor([0.7, 9.0]), "step_t": torch.tensor([1.1]), "max_num_steps": 99}},
        {"rtol": torch.tensor([1e-7, 1e-3]), "atol": torch.tensor(1e-9)},
        {"rtol": 0, "atol": 1e-8},
        {"atol": 0},
    ],
)
def test_adaptive_methods_and_their_options_compile(arguments):
    model, y0 = Forced(), tensor([1.0, 0.0])
    assert_like_torchdiffeq(model, y0, times(), [*model.parameters(), y0], **arguments)


def test_max_step_finds_a_narrow_bump():
    with compiled():
        y = sysid.odeint(
            lambda t, y: torch.stack([torch.ones(()), torch.exp(-(((y[0] - 61.3) / 0.01) ** 2))]),
            tensor([0.0, 0.0]),
            times(100.0, 2),
            options={"max_step": 0.01},
        )
    assert y[-1, 1].item() == pytest.approx(0.01 * torch.pi**0.5, rel=1e-5)


def test_a_blow_up_raises_and_names_the_member():
    with pytest.raises(SolveError, match=r"1 of 3 members \(the first is 2\).*blew up"):
        sysid.odeint(lambda t, y: y * y, tensor([[0.1], [0.2], [1.0]]), times())


def test_too_few_steps_raise():
    with pytest.raises(SolveError, match="ran out of steps"):
        sysid.odeint(Forced(), tensor([1.0, 0.0]), times(50.0, 2), options={"max_num_steps": 5})


def test_a_nan_in_a_trial_stage_only_shortens_the_step():
    y = sysid.odeint(lambda t, y: 0.05 - y.sqrt(), tensor(1.0), times(20.0), rtol=1e-3)
    assert y[-1].item() == pytest.approx(0.0025, rel=1e-2)


@pytest.mark.parametrize(
    ("y0", "t", "arguments", "error"),
    [
        (torch.ones(2), torch.tensor([0.0, 1.0, 0.5]), {}, AssertionError),
        (torch.ones(2), torch.tensor([0, 1]), {}, TypeError),
        (torch.ones(2), [0.0, 1.0], {}, AssertionError),
        ([1.0, 1.0], times(), {}, AssertionError),
        (torch.ones(2), times(), {"method": "dopri6"}, ValueError),
        (torch.ones(3), times(), {}, RuntimeError),
    ],
)
def test_bad_input_gets_torchdiffeqs_error(y0, t, arguments, error):
    with pytest.raises(error):
        sysid.odeint(lambda t, y: -y[:2], y0, t, **arguments)


def test_a_single_time_returns_the_start():
    assert sysid.odeint(lambda t, y: -y, torch.ones(2), torch.zeros(1)).tolist() == [[1.0, 1.0]]


def test_it_works_without_gradients_and_in_inference_mode():
    model, y0 = Forced(), tensor([1.0, 0.0])
    with compiled():
        with torch.inference_mode():
            inferred = sysid.odeint(model, y0, times(2.5))
        with torch.no_grad():
            plain = sysid.odeint(model, y0, times(2.5))
        tracked = sysid.odeint(model, y0, times(2.5))
    tracked.sum().backward()
    assert not plain.requires_grad
    assert torch.equal(inferred, tracked) and torch.equal(plain, tracked)


def test_the_gradient_is_that_of_the_values_at_the_solve():
    k = tensor(0.5)
    y = sysid.odeint(lambda t, y: -k * y, tensor(1.0), times(1.0))
    with torch.no_grad():
        k += 1
    y[-1].backward()
    assert k.grad.item() == pytest.approx(-(torch.e**-0.5), rel=1e-6)


def test_fresh_closures_are_not_kept_and_compile_once():
    kept = []
    for value in (0.5, 1.0, 1.5):
        k, other = tensor(value), noise(2)
        func = lambda t, y: -k * other * y  # noqa: B023, E731, F821
        sysid.odeint(func, noise(2), times()).sum().backward()
        kept += map(weakref.ref, (func, k, other))
        if value == 0.5:
            compiles = sites._field.cache_info().misses
    del func, k, other
    gc.collect()
    assert not any(ref() is not None for ref in kept)
    assert sites._field.cache_info().misses == compiles


def test_threads_do_not_mix_their_calls():
    def gradient(value):
        k = tensor(value)
        sysid.odeint(lambda t, y: -k * y, tensor(1.0), times(1.0))[-1].backward()
        return k.grad.item()

    values = noise(40)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(gradient, values.tolist())) == pytest.approx(
            (-(-values).exp()).tolist(), rel=1e-6
        )
