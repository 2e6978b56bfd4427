"""Switches and stiffness, against exact solutions."""

import pytest
import torch

import torchsysid as sysid
from tests.odeint.comparing import assert_close, compiled, noise, tensor, times


def solve(func, y0, t, **arguments):
    with compiled():
        return sysid.odeint(func, y0, t, **arguments)


@pytest.mark.parametrize("spelling", ["if", "where"])
def test_a_short_pulse_at_a_fitted_time(spelling):
    height, start, width, k = inputs = [tensor(value) for value in (2.0, 50.0, 1.0, 0.05)]

    def func(t, y):
        if spelling == "where":
            return torch.where((t >= start) & (t < start + width), height, 0.0) - k * y
        return height - k * y if start <= t < start + width else -k * y

    t = tensor([0.0, 20.0, 50.5, 70.0, 100.0], False)
    on, off = (t - start).clamp(min=0), (t - start - width).clamp(min=0)
    exact = height / k * (torch.exp(-k * off) - torch.exp(-k * on))
    assert_close(solve(func, tensor(0.0), t), exact, inputs, 1e-6)


def test_a_switch_in_decreasing_time():
    moment, t = tensor(1.3), times(0.0, 5, 2.0).requires_grad_()
    ours = solve(lambda t, y: torch.where(t < moment, 3.0, 1.0) * y, tensor(1.0), t)
    assert_close(ours, torch.exp(t - t[0] + 2 * (t - moment).clamp(max=0)), [moment, t], 1e-6)


def test_a_periodic_input_with_a_fitted_period():
    period, width, t = tensor(1.0), tensor(0.3), tensor([0.0, 1.2, 2.6, 5.1], False)
    ours = solve(lambda t, y: (t % period < width).double(), tensor(0.0), t)
    whole = torch.floor(t / period)
    assert_close(ours, whole * width + torch.minimum(t - whole * period, width), [period, width], 1e-6)


def test_each_member_crosses_a_level_at_its_own_time():
    fast, slow, level, y0, t = tensor(2.0), tensor(0.3), tensor(0.4), noise(20, grad=True), times()
    ours = solve(lambda t, y: -torch.where(y > level, fast, slow) * y, y0, t)
    moment, t = torch.log(y0 / level) / fast, t[:, None]
    exact = torch.where(t < moment, y0 * torch.exp(-fast * t), level * torch.exp(-slow * (t - moment)))
    assert_close(ours, exact, [fast, slow, level, y0], 1e-6)


def test_a_tank_that_overflows_forgets_its_start():
    inflow, top, y0, t = tensor(1.5), tensor(2.0), tensor(0.1), times()
    ours = solve(lambda t, y: inflow if y < top else 0 * y, y0, t)
    assert_close(ours, torch.minimum(y0 + inflow * t, top), [inflow, top, y0], 1e-6)


def test_friction_that_changes_sign():
    push, friction, v0, t = tensor(2.0), tensor(0.5), tensor(-1.3), times()
    ours = solve(lambda t, v: push - friction * torch.sign(v), v0, t)
    moment = -v0 / (push + friction)
    exact = torch.where(t < moment, v0 + (push + friction) * t, (push - friction) * (t - moment))
    assert_close(ours, exact, [push, friction, v0], 1e-6)


def test_two_states_that_cross_together():
    y0, t = tensor([0.5, 0.5, 0.0]), times()
    ours = solve(lambda t, y: torch.cat([torch.where(y[:2] < 1, 1.0, 3.0), 0 * y.sum()[None]]), y0, t)
    free = y0[:2] + t[:, None]
    assert_close(ours, torch.cat([free + 2 * (free - 1).clamp(min=0), y0[2:].expand(6, 1)], 1), [y0], 1e-6)


def test_a_relay_may_switch_two_hundred_times_at_a_tight_tolerance():
    force, height, t = tensor(1.0), tensor(0.5), times(399.7, 4)
    y0 = torch.stack([height, 0 * height])
    ours = solve(lambda t, y: torch.stack([y[1], -force * y[0].sign()]), y0, t, rtol=1e-11, atol=1e-13)
    fall = (2 * height / force).sqrt()
    turns = torch.round(t / (2 * fall))
    exact = (-1) ** turns * (height - force * (t - 2 * turns * fall) ** 2 / 2)
    # Each switch shifts the period a little, so the error grows with the square of their number.
    assert_close(ours[:, 0], exact, [force, height], 1e-6)


def test_switches_that_only_kink_add_nothing_to_the_gradient():
    first, second = ((noise(*shape, seed=shape[0]) - 1).requires_grad_() for shape in ((2, 30), (30, 2)))
    switched, kinked = (
        solve(lambda t, y, kink=kink: kink(y @ first) @ second - 1, noise(2), times(), rtol=1e-11, atol=1e-13)
        for kink in (lambda x: torch.where(x > 0, x, 0), torch.relu)
    )
    assert_close(switched, kinked, [first, second])


def test_a_staircase_of_the_state():
    k, y0, t = tensor(1.0), tensor(1.5), tensor([0.0, 0.2, 0.7, 1.2], False)
    exact = torch.stack([y0, y0 + k * t[1], 2 + 2 * (k * t[2] - 2 + y0), 3 + 3 * (k * t[3] - 2.5 + y0)])
    assert_close(solve(lambda t, y: k * y.floor(), y0, t), exact, [k, y0], 1e-6)


@pytest.mark.parametrize("kink", [torch.relu, lambda x: max(x, 0), lambda x: torch.where(x > 0, x, 0.0)])
def test_a_kink(kink):
    k, y0, t = tensor(2.0), tensor(-0.5), times()
    exact = torch.where(t < -y0, y0 + t, (1 - torch.exp(-k * (t + y0))) / k)
    assert_close(solve(lambda t, y: 1 - k * kink(y), y0, t), exact, [k, y0])


@pytest.mark.parametrize("root", [lambda y: torch.where(y > 0, y.sqrt(), 0), lambda y: y.clamp(min=0).sqrt()])
def test_a_tank_that_runs_dry_has_a_finite_gradient(root):
    k, y0, t = tensor(1.5), tensor(1.0), times()
    exact = (y0.sqrt() - k * t / 2).clamp(min=0) ** 2
    assert_close(solve(lambda t, y: -k * root(y), y0, t), exact, [k, y0])


def test_a_tank_that_starts_dry():
    k, root = tensor(0.8), tensor([0.0, 0.3, 0.7, 1.1], False)
    # The exact times at which the root of the level has these values, whatever k is.
    t = -2 * (k * root + torch.log1p(-k * root)) / k**2
    level = solve(lambda t, y: 1 - k * y.sqrt(), tensor(0.0), t)
    torch.testing.assert_close(level, root**2, rtol=1e-6, atol=0)
    assert torch.autograd.grad(level.sum(), k)[0].item() == pytest.approx(0, abs=1e-5)


def test_chatter_raises():
    with pytest.raises(RuntimeError, match="chatters"):
        solve(lambda t, y: -torch.sign(y) + 0.5, tensor(0.3), times())


@pytest.mark.parametrize("start", [1.0, 0.0])
def test_stiff_members_beside_others(start):
    fast, slow, t = tensor([3.0, 1e7, 2.0, 1e4]), tensor(0.5), times(4.0).requires_grad_()
    y0 = tensor([[start, 0.0]] * 4)
    ours = solve(lambda t, y: torch.stack([-slow * y[:, 0], fast * (y[:, 0] - y[:, 1])], 1), y0, t)
    since = t[:, None] - t[0]
    first, share = y0[:, 0] * torch.exp(-slow * since), fast / (fast - slow)
    second = share * first + (y0[:, 1] - share * y0[:, 0]) * torch.exp(-fast * since)
    assert_close(ours, torch.stack([first, second], 2), [fast, slow, y0], 1e-5)


def test_a_stiff_function_with_a_fitted_switch():
    moment, k, t = tensor(0.7), tensor(2e3), times()
    ours = solve(lambda t, y: torch.stack([k * ((t > moment) * 1.0 - y[0]), y[0]]), tensor([0.0, 0.0]), t)
    on = (t - moment).clamp(min=0)
    first = 1 - torch.exp(-k * on)
    assert_close(ours, torch.stack([first, on - first / k], 1), [moment], 1e-6)


def test_a_very_stiff_function_with_a_fitted_switch_has_values_and_says_why_no_gradient():
    moment = tensor(0.7)
    y = solve(lambda t, y: 1e9 * (1 + (t > moment) * 1.0 - y), tensor(0.0), times())
    assert y.tolist() == pytest.approx([0, 1, 2, 2, 2, 2], rel=1e-6)
    with pytest.raises(RuntimeError, match="very stiff, and has a jump"):
        y.sum().backward()
