"""Fits from the bounds alone, against known optima."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.optimize import least_squares, minimize
from torch import distributions as D
from torch import nn

import torchsysid as sysid
from tests.building import ode, zeros
from tests.problems import REAL, SMALL, lorenz
from torchsysid.compiler.errors import NotCompiledWarning

T = np.linspace(0, 4, 15)
Y = 3 * np.exp(-0.7 * T) + 0.05 * np.random.default_rng(0).standard_normal(len(T))
BEST = least_squares(lambda k: k[1] * np.exp(-k[0] * T) - Y, [1, 1], xtol=1e-14, ftol=1e-14).x
DATA = sysid.Data({"t": T, "x": Y})


def decay(rate=lambda k, t, x: -k[0] * x, k=(5.0, 5.0), **options):
    return ode(rate, lambda k: k[1:2], k=k, states=("x",), **options)


@pytest.mark.parametrize("name", SMALL)
def test_small_problems_for_every_seed(name):
    reference = SMALL[name]
    for seed in range(20):
        result = sysid.fit(reference.model(), reference.data(), seed=seed)
        assert result.converged
        assert result.loss == pytest.approx(reference.loss, rel=1e-3)


@pytest.mark.parametrize("name", REAL)
def test_real_problems(name):
    reference = REAL[name]
    result = sysid.fit(reference.model(), reference.data(), seed=0)
    assert result.converged
    assert result.loss == pytest.approx(reference.loss, rel=5e-4)


@pytest.mark.parametrize("seed", range(3))
def test_chaotic_record(seed):
    reference = lorenz(seed)
    assert sysid.fit(reference.model(), reference.data(), seed=seed).loss <= reference.loss


def test_same_seed_gives_the_same_bits_with_any_number_of_threads():
    before, results = torch.get_num_threads(), []
    try:
        for threads in (1, 2, 5):
            torch.set_num_threads(threads)
            model = SMALL["lynx_hare"].model()
            result = sysid.fit(model, SMALL["lynx_hare"].data(), seed=3)
            results.append((result.loss, result.evaluations, [p.tolist() for p in model.parameters()]))
    finally:
        torch.set_num_threads(before)
    assert results[0] == results[1] == results[2]


@pytest.mark.parametrize(
    ("options", "rtol"),
    [
        ({}, 1e-6),
        ({"method": "local"}, 1e-6),
        ({"batch_size": 4}, 1e-6),
        ({"engine": "torch"}, 1e-6),
        ({"method": "random_search"}, 1e-4),
        ({"method": "random_search", "batch_size": 5}, 2e-2),
    ],
    ids=str,
)
def test_each_method_leaves_the_optimum_in_the_model(options, rtol):
    model = decay(bounds=(0, 10))
    result = sysid.fit(model, DATA, seed=0, **options)
    assert result.converged
    np.testing.assert_allclose(model.k.detach(), BEST, rtol=rtol)


@pytest.mark.parametrize("bounds", [None, (0, None), (-1e6, 1e6), (1e-12, 1e12), (0, 1e30)], ids=str)
def test_open_and_very_wide_bounds(bounds):
    np.testing.assert_allclose(sysid.fit(decay(bounds=bounds), DATA, seed=0).params["k"], BEST, rtol=1e-6)


@pytest.mark.parametrize(
    ("unit", "tick", "origin"), [(1e-12, 1, 0), (1e12, 1, 0), (1, 3600, 1.7e9), (1, 1e-9, 0)]
)
def test_units_do_not_matter(unit, tick, origin):
    model = decay(k=None, bounds=(0, [10 / tick, 10 * unit]), t0="first")
    result = sysid.fit(model, sysid.Data({"t": origin + tick * T, "x": unit * Y}), seed=0)
    np.testing.assert_allclose(result.params["k"], BEST * [1 / tick, unit], rtol=1e-6)


def test_optimum_on_a_bound_is_reached_exactly():
    assert sysid.fit(decay(bounds=([1, 0], 10)), DATA, seed=0).params["k"][0] == 1


def test_model_that_cannot_be_compiled_still_fits():
    with pytest.warns(NotCompiledWarning):
        result = sysid.fit(decay(lambda k, t, x: -float(k[0]) * x, bounds=(0, 10)), DATA, seed=0, rtol=1e-7)
    np.testing.assert_allclose(result.params["k"], BEST, rtol=1e-5)


@pytest.mark.parametrize(
    "law",
    [
        lambda x, s: D.StudentT(3.0, x, s),
        lambda x, s: D.Cauchy(x, s),
        lambda x, s: D.Gamma(1 / s, 1 / (s * x)),
        lambda x, s: D.NegativeBinomial(1 / s, logits=(x * s).log()),
        lambda x, s: D.Weibull(x, 1 / s),
        lambda x, s: D.TransformedDistribution(D.Normal(x.log(), s), D.ExpTransform()),
    ],
    ids=["student", "cauchy", "gamma", "negative binomial", "weibull", "transformed"],
)
def test_maximum_likelihood(law):
    t = torch.linspace(0, 4, 60, dtype=torch.float64)
    y = torch.from_numpy(
        1 + np.random.default_rng(1).negative_binomial(5, 5 / (5 + 80 * np.exp(-0.5 * t.numpy())))
    ).double()

    def loss(logarithms):
        rate, start, s = torch.from_numpy(logarithms).exp()
        return -law(start * torch.exp(-rate * t), s).log_prob(y).sum().item()

    expected = minimize(
        loss, np.log([0.5, 80, 1]), method="Nelder-Mead", options={"xatol": 1e-8, "fatol": 1e-10}
    )
    model = decay(k=None, bounds=(0.01, [5, 500, 50]), observe=lambda k, t, x: law(x, k[2]))
    result = sysid.fit(model, sysid.Data({"t": t, "x": y}), seed=0)
    assert result.converged
    assert result.loss == pytest.approx(expected.fun, abs=1e-5)


class Oscillators(sysid.ODE):
    states, outputs = ("x", "v"), ("x",)

    def __init__(self, labels):
        super().__init__()
        self.damping = sysid.Parameter(bounds=(0.01, 2))
        self.frequency = sysid.Parameter(bounds=(0.5, 6), per_experiment=labels)
        self.x0 = sysid.Parameter(bounds=(-3, [3, 3]), per_experiment=labels)

    def initial(self):
        return self.x0

    def forward(self, t, x):
        return torch.stack([self.frequency * x[1], -self.frequency * x[0]]) - self.damping * x


def test_experiments_with_unlike_parameters_of_their_own():
    rng, t = np.random.default_rng(0), np.linspace(0, 10, 60)
    frequency, phase = rng.uniform(1, 5, (40, 1)), rng.uniform(0, 2 * np.pi, (40, 1))
    noise = 0.05 * rng.standard_normal((40, 60))
    x = 2 * np.exp(-0.2 * t) * np.cos(frequency * t + phase) + noise
    data = sysid.Data(
        pd.DataFrame({"experiment": np.arange(40).repeat(60), "t": np.tile(t, 40), "x": x.ravel()})
    )
    result = sysid.fit(Oscillators(data.experiments), data, seed=0)
    assert result.loss < (noise**2).sum()
    np.testing.assert_allclose(result.params["frequency"], frequency[:, 0], atol=0.03)


@pytest.mark.parametrize("width", [4, 128])
def test_network_learns_a_missing_term(width):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        net = nn.Sequential(nn.Linear(1, width), nn.Tanh(), nn.Linear(width, 1))
    model = ode(lambda k, t, x: net(x), [0.1])
    model.net = net
    model.k.requires_grad_(False)
    result = sysid.fit(model, sysid.Data({"t": T, "x": 1 / (1 + 9 * np.exp(-2 * T))}), seed=0)
    assert result.loss < 1e-5


@pytest.mark.parametrize("method", ["auto", "local", "random_search"])
@pytest.mark.parametrize("budget", [1, 5, 150])
def test_spent_budget_is_not_convergence(method, budget):
    result = sysid.fit(
        SMALL["lynx_hare"].model(), SMALL["lynx_hare"].data(), seed=0, method=method, max_evaluations=budget
    )
    assert result.evaluations <= budget
    assert math.isfinite(result.loss)
    assert budget > 5 or not result.converged
    assert result.converged or "budget" in result.message


def test_error_says_why_all_candidates_failed():
    model = ode(lambda k, t, x: k[0] * x**2, [1.0], k=[3.0], bounds=(2, 5))
    with pytest.raises(RuntimeError, match=r"every candidate failed.*blew up"):
        sysid.fit(model, zeros([1.0]), seed=0)
    assert model.k.item() == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tol": 1}, "no option 'tol'.*rtol"),
        ({"method": "lm"}, "method must be"),
        ({"batch_size": 0}, "batch_size"),
        ({"rtol": -1}, "rtol"),
    ],
)
def test_unknown_options_are_rejected(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sysid.fit(decay(), DATA, **options)


@pytest.mark.parametrize("seed", range(5))
def test_parameter_that_acts_in_one_experiment_of_a_hundred(seed):
    t, forced = np.tile(np.linspace(0, 10, 60), 100), np.arange(6000) // 60 == 37
    model = ode(
        lambda k, t, x, u: u * torch.sin(k[1] * t) - k[0] * x,
        [1.0],
        k=[0.5, 7.0],
        bounds=(0.1, 30),
        inputs=("u",),
    )
    table = {"experiment": np.arange(6000) // 60, "t": t, "u": 5.0 * forced}
    table["x"] = sysid.simulate(model, sysid.Data(table))["x"] + np.random.default_rng(0).normal(
        0, 0.01, 6000
    )
    model.k.data.fill_(15)
    np.testing.assert_allclose(
        sysid.fit(model, sysid.Data(table), seed=seed).params["k"], [0.5, 7], rtol=0.01
    )
