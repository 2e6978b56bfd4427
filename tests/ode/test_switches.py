"""Pulses, switches, inputs and doses against closed forms, on both engines."""

import numpy as np
import pytest
import torch
from scipy.integrate import quad
from scipy.interpolate import CubicSpline
from scipy.special import exprel

import torchsysid as sysid
from tests.building import ENGINES, exact, loss_and_gradient, ode, zeros
from tests.problems import REAL

pytestmark = pytest.mark.parametrize("engine", ENGINES)

PULSES = {
    "where": (lambda t: torch.where((t >= 50) & (t < 50.01), 100.0, 0.0), 1),
    "if": (lambda t: torch.tensor(100.0 if 50 <= t < 50.01 else 0.0), 1),
    "distance": (lambda t: ((t - 50).abs() < 0.005) * 100.0, 1),
    "triangle": (lambda t: 1e4 * torch.relu(0.01 - (t - 50).abs()), 1),
    "daily": (lambda t: torch.where(t % 24 < 0.01, 100.0, 0.0), 5),
    "sine": (lambda t: (torch.sin(t / 5) > 0.9999) * 1.0, 3 * 10 * np.arccos(0.9999)),
    "smooth": (lambda t: torch.exp(-((t - 47) ** 2)), np.sqrt(np.pi)),
    "narrow bell": (lambda t: torch.exp(-(((t - 47.3) / 1e-3) ** 2)), 1e-3 * np.sqrt(np.pi)),
    "bell as a product": (lambda t: torch.exp(1e6 * (47.3 - t) * (t - 47.3)), 1e-3 * np.sqrt(np.pi)),
    "daily bell": (lambda t: torch.exp(-(((t % 24 - 8) / 1e-3) ** 2)), 4e-3 * np.sqrt(np.pi)),
    "top of a bell": (lambda t: (torch.exp(-((t - 47.3) ** 2)) > 0.99) * 1.0, 2 * np.sqrt(-np.log(0.99))),
    "soft window": (lambda t: torch.sigmoid(4e3 * (t - 47.3)) * torch.sigmoid(4e3 * (47.31 - t)), 0.01),
    "sech": (lambda t: torch.cosh(((t - 47.3) / 1e-3).clamp(-300, 300)) ** -2, 2e-3),
}


@pytest.mark.parametrize("name", PULSES)
def test_short_pulse_is_never_stepped_over(name, engine):
    pulse, area = PULSES[name]
    frame = sysid.simulate(ode(lambda k, t, x: pulse(t).reshape(1), [0.0]), [100.0], engine=engine)
    assert frame["x"][0] == pytest.approx(area, rel=1e-6)


def check(model, data, engine, loss, rtol=1e-5):
    found = loss_and_gradient(sysid.Problem(model, data, engine=engine))
    np.testing.assert_allclose(np.hstack(found), np.hstack(exact(loss, model.k.tolist())), rtol=rtol)


def test_gradient_includes_a_switch_at_a_fitted_time(engine):
    model = ode(lambda k, t, x: k[0] * x if t < k[1] else -x, [1.0], k=[0.5, 1.3])
    check(model, zeros([3.0]), engine, lambda k: torch.exp(2 * (k[0] * k[1] - (3 - k[1]))))


def test_gradient_includes_a_switch_at_a_level(engine):
    model = ode(lambda k, t, x: torch.where(x < k[1], k[0] * x, 0.25), [1.0], k=[0.5, 2.0])
    check(model, zeros([4.0]), engine, lambda k: (k[1] + 0.25 * (4 - k[1].log() / k[0])) ** 2)


def test_gradient_through_a_kink(engine):
    model = ode(lambda k, t, x: k[0] * x.clamp(max=k[1]), [1.0], k=[0.5, 2.0])
    check(model, zeros([4.0]), engine, lambda k: (k[1] + k[0] * k[1] * (4 - k[1].log() / k[0])) ** 2)


def test_unused_branch_leaves_the_gradient_finite(engine):
    model = ode(lambda k, t, x: torch.where(x > 0, x.sqrt(), 0.0) - k[0], [-1.0], k=[0.5])
    check(model, zeros([2.0]), engine, lambda k: (1 + 2 * k[0]) ** 2)


@pytest.mark.parametrize("interpolate", ["hold", "linear", "cubic"])
def test_inputs_are_integrated_exactly(interpolate, engine):
    t, u = np.array([0, 1, 1.001, 2.5, 4, 7]), np.array([1, 30, -2, 0.5, 3, 1])
    model = ode(lambda k, t, x, u: u, [0.0], inputs=("u",), interpolate=interpolate)
    expected = {
        "hold": np.append(0, np.cumsum(u[:-1] * np.diff(t))),
        "linear": np.append(0, np.cumsum((u[:-1] + u[1:]) / 2 * np.diff(t))),
        "cubic": CubicSpline(t, u).antiderivative()(t),
    }
    frame = sysid.simulate(model, sysid.Data({"t": t, "u": u}), engine=engine)
    np.testing.assert_allclose(frame["x"], expected[interpolate], rtol=1e-9)


@pytest.mark.parametrize("algebraic", [(), ("y",)])
def test_measurement_at_a_dose_sees_it(algebraic, engine):
    def rate(k, t, x):
        return torch.stack([-k[0] * x[0], x[1] - 2 * x[0] if algebraic else 0 * x[1]])

    model = ode(rate, [0.0, 0.0], k=[0.3], impulses={"dose": "x"}, algebraic=algebraic)
    t, dose = np.array([0, 1, 2, 2.5, 3]), np.array([5, 0, 1, np.nan, 2])
    frame = sysid.simulate(model, sysid.Data({"t": t, "dose": dose}), engine=engine)
    expected = sum(
        d * np.exp(-0.3 * (t - at)) * (t >= at) for at, d in zip(t, np.nan_to_num(dose), strict=True)
    )
    np.testing.assert_allclose(frame["x"], expected, rtol=1e-7)
    np.testing.assert_allclose(frame["y"], 2 * expected * len(algebraic), rtol=1e-7)


def test_gradient_of_the_overflowing_tanks(engine):
    reference = REAL["tanks"]
    model, frame = reference.solved(), reference.data().to_frame()
    data = sysid.Data(frame.iloc[: 1024 if engine == "compiled" else 12])
    precise = sysid.Problem(model, data, rtol=1e-12)
    theta = precise.free.values() * 1.02
    steps = torch.diag(1e-5 * theta)
    expected = (precise.losses(theta + steps) - precise.losses(theta - steps)) / 2e-5
    found = sysid.Problem(model, data, engine=engine).objective().differentiable(theta)[1]() * theta
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-5 * expected.abs().max())


def test_band_of_a_state_is_not_stepped_over(engine):
    model = ode(lambda k, t, x: torch.stack([((x[1] > 50) & (x[1] < 60)) * 1.0, k[0]]), [0.0, 0.0])
    assert sysid.simulate(model, [100.0], engine=engine)["x"][0] == pytest.approx(10, rel=1e-5)


def test_inputs_of_different_degrees(engine):
    model = ode(lambda k, t, x, u: u.prod().reshape(1), [0.0], inputs=("a", "b"), interpolate={"a": "linear"})
    frame = sysid.simulate(model, sysid.Data({"t": [0, 1, 2], "a": [0, 2, 4], "b": [1, 3, 5]}), engine=engine)
    np.testing.assert_allclose(frame["x"], [0, 1, 10])


def test_rate_that_is_zero_over_zero_at_a_centre(engine):
    def rate(k, t, x):
        return ((t - k) / (torch.exp((t - k) / 100) - 1)).reshape(1)

    truth = quad(lambda t: 100 / exprel((t - 0.5) / 100), 0, 10)[0]
    frame = sysid.simulate(ode(rate, [0.0], k=[0.5]), [10.0], engine=engine)
    assert frame["x"][0] == pytest.approx(truth, rel=1e-7)
