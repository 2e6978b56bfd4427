"""Gradients for many parameters come from a reverse sweep. Here it takes small models too."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.distributions import Normal

import torchsysid as sysid
from tests.building import exact, loss_and_gradient, ode, zeros
from torchsysid.ode import compiled


@pytest.fixture(autouse=True)
def by_sensitivities(monkeypatch):
    """The number of lanes in each call that the sweep left to forward sensitivities."""
    counts, original = [], compiled.CompiledEngine._from_sensitivities
    monkeypatch.setattr(compiled, "MANY", 1)
    monkeypatch.setattr(compiled, "REVERSE_COST", 0)
    monkeypatch.setattr(
        compiled.CompiledEngine,
        "_from_sensitivities",
        lambda self, work: counts.append(len(work.theta)) or original(self, work),
    )
    return counts


def differences(model, data, pick=lambda problem: None):
    problem = sysid.Problem(model, data, rtol=1e-13, seed=0)
    centre, batch = problem.free.values(), pick(problem)
    steps = torch.full_like(centre, 1e-4).diag()
    up, down = problem.losses(centre + steps, batch), problem.losses(centre - steps, batch)
    return ((up - down) / (2 * steps.diag())).numpy()


class Clinic(sysid.ODE):
    states, outputs, t0 = ("gut", "blood"), ("level", "left"), "first"
    inputs, impulses, interpolate = ("flow", "weight"), {"dose": "gut"}, {"flow": "cubic"}

    def __init__(self, labels):
        super().__init__()
        self.rates = sysid.Parameter([1.1, 0.4, 0.2], bounds=(0.01, 10))
        self.first = sysid.Parameter(0.7, bounds=(0, 5), per_experiment=labels)
        self.volume = sysid.Parameter(2.0, per_experiment=labels).requires_grad_(False)
        self.noise = sysid.Parameter(0.3, bounds=(0.01, 10))

    def initial(self, u):
        return [self.first * u[1], self.first**2]

    def forward(self, t, x, u):
        uptake = self.rates[0] * x[0] / (1 + x[0])
        return [-uptake, uptake - self.rates[1] * x[1] + self.rates[2] * u[0] * torch.cos(t)]

    def observe(self, t, x, u):
        return Normal(torch.stack([x[1] / self.volume + self.rates[2] * u[0], x[0] ** 2 + t]), self.noise)


def visits(count):
    """With doses at the first and last rows, replicates, missing cells, and an experiment of one row."""
    rng, parts = np.random.default_rng(0), []
    for label in range(count):
        t = label + np.sort(rng.uniform(0, 5, 1 if label == 2 else 7 + label))
        dose = np.where(np.isin(np.arange(len(t)), (0, 3, len(t) - 1)), rng.uniform(1, 2, len(t)), np.nan)
        part = pd.DataFrame(
            {"t": t, "experiment": label, "flow": rng.random(len(t)), "weight": 1 + label / 9}
        )
        parts += [part.assign(dose=dose), part.iloc[1::3]]
    table = pd.concat(parts, ignore_index=True)
    table[["level", "left"]] = np.where(
        rng.random((len(table), 2)) < 0.2, np.nan, rng.random((len(table), 2))
    )
    return sysid.Data(table)


@pytest.mark.parametrize("experiments", [1, 11])
@pytest.mark.parametrize("batched", [False, True])
def test_inputs_doses_and_likelihoods_against_differences(experiments, batched, by_sensitivities):
    def pick(problem):
        return problem.batches(3)[0] if batched else None

    data = visits(experiments)
    problem = sysid.Problem(Clinic(data.experiments), data, seed=0)
    problem.loss(pick(problem)).backward()
    found = torch.cat([p.grad.reshape(-1) for p in problem.free.tensors])
    np.testing.assert_allclose(found, differences(problem.model, data, pick), rtol=2e-6, atol=1e-6)
    assert not by_sensitivities


@pytest.mark.parametrize("unit", [1e-12, 1.0, 1e12])
def test_state_at_rest_has_an_accurate_gradient_in_any_unit(unit):
    model = ode(lambda k, t, x: 3 * (k / unit - x), [1.0], k=[unit], bounds=(0, 9 * unit))
    _, found = loss_and_gradient(sysid.Problem(model, zeros([0.7, 1.0])))
    assert found[0] * unit == pytest.approx(2 * (2 - np.exp(-2.1) - np.exp(-3)), rel=1e-6)


def test_stiff_experiments_alone_are_left_to_sensitivities(by_sensitivities):
    model = ode(lambda k, t, x, u: u * (k[0] - x), [0.0], k=[2.0], inputs=("u",))
    data = zeros([1.0] * 3, u=[1, 1e7, 2], experiment=[0, 1, 2])
    truth = exact(lambda k: ((k[0] * (1 - torch.tensor([-1, -1e7, -2]).double().exp())) ** 2).sum(), [2.0])
    np.testing.assert_allclose(loss_and_gradient(sysid.Problem(model, data))[1], truth[1], rtol=1e-6)
    assert by_sensitivities == [1]


def test_too_long_a_tape_is_left_to_sensitivities(monkeypatch, by_sensitivities):
    monkeypatch.setattr(compiled, "TAPE", 1000)
    model = ode(lambda k, t, x: [k[0] * x[1], -k[0] * x[0]], [0.0, 1.0], k=[30.0], outputs=("x",))
    found = loss_and_gradient(sysid.Problem(model, zeros([10.0])))[1]
    assert found[0] == pytest.approx(10 * np.sin(600), rel=1e-3)
    assert by_sensitivities == [1]


def test_failed_solve_has_a_zero_gradient():
    loss, found = loss_and_gradient(sysid.Problem(ode(lambda k, t, x: k * x**2, [1.0]), zeros([2.0])))
    assert (loss, found[0]) == (np.inf, 0)


class Hybrid(sysid.ODE):
    states = ("x", "y")

    def __init__(self, activation):
        super().__init__()
        with torch.random.fork_rng():
            torch.manual_seed(0)
            self.net = nn.Sequential(nn.Linear(2, 24), activation(), nn.Linear(24, 2)).double()

    def initial(self):
        return torch.tensor([1.0, 0.0])

    def forward(self, t, x):
        return torch.stack([x[1], -x[0]]) + 0.3 * self.net(x)


@pytest.mark.parametrize("activation", [nn.Tanh, nn.ReLU])
def test_network_against_differences(activation, by_sensitivities):
    model, data = Hybrid(activation), zeros(np.linspace(0, 8, 17), "x", "y")
    found, truth = loss_and_gradient(sysid.Problem(model, data))[1], differences(model, data)
    np.testing.assert_allclose(found, truth, atol=1e-5 * abs(truth).max())
    assert not by_sensitivities
