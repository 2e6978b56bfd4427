import copy
import math
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats
from torch import distributions as D

import torchsysid as sysid
from tests.building import ENGINES, loss_and_gradient, ode, zeros
from tests.problems import SMALL


def decay(**options):
    return ode(lambda k, t, x: -k[0] * x, [1.0, 2.0], k=[0.5], **options)


def lynx_hare(**options):
    return sysid.Problem(SMALL["lynx_hare"].solved(), SMALL["lynx_hare"].data(), **options)


def test_names_and_bounds():
    problem = lynx_hare()
    assert problem.names == ["growth", "predation", "death", "uptake", "x0[0]", "x0[1]"]
    assert problem.bounds.tolist() == [[0.05, 1e-3, 0.05, 1e-3, 1, 1], [5, 1, 5, 1, 100, 100]]


@pytest.mark.parametrize("engine", ENGINES)
def test_untidy_rows_and_known_deviations(engine):
    t, x, y = (
        np.array([2, 0, 1, 0, 2, 3.0]),
        np.array([0.3, 1.1, np.nan, 0.8, 0.4, np.nan]),
        np.array([1, 2, 1, np.nan, 0.5, np.nan]),
    )
    data = sysid.Data({"t": t, "x": x, "y": y, "s": t + 1}, sd={"x": 0.1, "y": "s"})
    expected = np.nansum(((np.exp(-t / 2) - x) / 0.1) ** 2) + np.nansum(
        ((2 * np.exp(-t / 2) - y) / (t + 1)) ** 2
    )
    loss, gradient = loss_and_gradient(sysid.Problem(decay(), data, engine=engine))
    assert loss == pytest.approx(expected, rel=1e-7)
    assert np.isfinite(gradient).all()


LAWS = {
    "normal": (lambda x: D.Normal(x, 0.3), lambda x: stats.norm(x, 0.3).logpdf),
    "log-normal": (lambda x: D.LogNormal(x.log(), 0.3), lambda x: stats.lognorm(0.3, scale=x).logpdf),
    "student": (lambda x: D.StudentT(4.0, x, 0.3), lambda x: stats.t(4, x, 0.3).logpdf),
    "gamma": (lambda x: D.Gamma(3.0, 3 / x), lambda x: stats.gamma(3, scale=x / 3).logpdf),
    "poisson": (lambda x: D.Independent(D.Poisson(x), 1), lambda x: stats.poisson(x).logpmf),
    "binomial": (lambda x: D.Binomial(5, x / 3), lambda x: stats.binom(5, x / 3).logpmf),
    "negative binomial": (
        lambda x: D.NegativeBinomial(3.0, x / (3 + x)),
        lambda x: stats.nbinom(3, 3 / (3 + x)).logpmf,
    ),
    "multivariate": (
        lambda x: D.MultivariateNormal(x, 0.09 * torch.eye(2)),
        lambda x: stats.norm(x, 0.3).logpdf,
    ),
}


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("name", LAWS)
def test_likelihoods_with_missing_cells(name, engine):
    law, density = LAWS[name]
    t, y = np.array([0, 1, 2.0]), np.array([[1, 3], [np.nan, 1], [2, np.nan]])

    def expected(k):
        return -np.nansum(density(np.exp(-k * t)[:, None] * [1, 2])(y))

    data = sysid.Data({"t": t, "x": y[:, 0], "y": y[:, 1]})
    loss, gradient = loss_and_gradient(
        sysid.Problem(decay(observe=lambda k, t, x: law(x)), data, engine=engine)
    )
    assert loss == pytest.approx(expected(0.5), rel=1e-7)
    assert gradient[0] == pytest.approx((expected(0.50001) - expected(0.49999)) / 2e-5, rel=1e-6)


@pytest.mark.parametrize("engine", ENGINES)
def test_failures_cost_only_their_own_candidate(engine):
    model = ode(
        lambda k, t, x: k[0] * x**2 + 0 * k[1].sqrt(),
        [1.0],
        k=[0, 1, 1],
        observe=lambda k, t, x: D.Poisson(k[2] * x),
    )
    theta = [[-1, 1, 1], [5, 1, 1], [-1, -1, 1], [-1, 1, -1], [math.nan, 1, 1], [0.5, 1, 1]]
    losses = sysid.Problem(model, zeros([1.0]), engine=engine).losses(theta)
    np.testing.assert_allclose(losses, [0.5, math.inf, math.inf, math.inf, math.inf, 2], rtol=1e-6)


@pytest.mark.parametrize("engine", ENGINES)
def test_nan_in_a_trial_stage_only_shortens_the_step(engine):
    frame = sysid.simulate(ode(lambda k, t, x: 0.05 - x.sqrt(), [1.0]), [10.0], rtol=1e-3, engine=engine)
    assert frame["x"][0] == pytest.approx(0.0025, rel=1e-2)


def test_step_budget_is_each_candidates_own():
    model = ode(lambda k, t, x: torch.stack([k[0] * x[1], -k[0] * x[0]]), [1.0, 0.0])
    losses = sysid.Problem(model, zeros([1.0], "x", "y"), max_steps=100).losses([[1.0], [1e5]])
    np.testing.assert_allclose(losses, [1, math.inf], rtol=1e-6)


class Subjects(sysid.ODE):
    states, inputs, t0 = ("x",), ("dose",), "first"

    def __init__(self, labels):
        super().__init__()
        self.rate = sysid.Parameter(0.5, bounds=(0.1, 2), per_experiment=labels)
        self.gain = sysid.Parameter(1.0, bounds=(0.1, 2))
        self.weight = sysid.Parameter(1.0, per_experiment=labels).requires_grad_(False)

    def initial(self, u):
        return self.gain * u / self.weight

    def forward(self, t, x, u):
        return -self.rate * x


SUBJECTS = pd.DataFrame(
    {"experiment": list("abbacb"), "t": [5, 0, 1, 7, 3, 2.5], "dose": [1, 2, 2, 1, 3, 2], "x": 0.0}
)


@pytest.mark.parametrize("engine", ENGINES)
def test_parameters_per_experiment_follow_their_labels(engine):
    model = Subjects(["c", "b", "unused", "a"])
    model.rate.data[:], model.weight.data[1] = torch.tensor([0.25, 0.5, 1, 1.5]), 4
    loss, gradient = loss_and_gradient(sysid.Problem(model, sysid.Data(SUBJECTS), engine=engine))
    b = 0.25 * np.exp(-np.array([0, 1, 2.5]))
    assert loss == pytest.approx(9 + b.sum() + 1 + np.exp(-6))
    np.testing.assert_allclose(
        gradient, [0, -2 * b @ [0, 1, 2.5], 0, -4 * np.exp(-6), 2 * loss], rtol=1e-6, atol=1e-12
    )
    with pytest.raises(ValueError, match="no value for experiment 'c'"):
        sysid.Problem(Subjects(["a", "b"]), sysid.Data(SUBJECTS))


@pytest.mark.parametrize(
    "problem", [lynx_hare, lambda: sysid.Problem(Subjects(list("abc")), sysid.Data(SUBJECTS))]
)
def test_batches_add_up_to_the_whole(problem):
    problem = problem()
    batches = problem.batches(2)
    assert len(batches) == (11 if len(problem.data) == 21 else 2)
    assert sum(map(problem.loss, batches)).item() == pytest.approx(problem.loss().item(), rel=1e-13)


def test_closure_serves_an_optimizer_that_holds_some_parameters():
    problem = lynx_hare()
    problem.model.x0.data.fill_(10)
    optimizer = torch.optim.LBFGS([problem.model.x0], line_search_fn="strong_wolfe", max_iter=50)
    optimizer.step(problem.closure())
    assert problem.loss().item() == pytest.approx(590.575, abs=0.01)
    scores = problem.closure().score([problem.model.x0], problem.model.x0.detach()[None])
    assert scores.item() == problem.loss().item()


def test_gradient_is_that_of_the_values_that_gave_the_loss():
    problem = sysid.Problem(decay(), zeros([1.0], "x", "y"))
    loss = problem.loss()
    problem.model.k.data.fill_(3)
    (2 * loss).backward()
    assert problem.model.k.grad.item() == pytest.approx(-20 * math.exp(-1))


def test_candidates_do_not_depend_on_threads_or_neighbours():
    problem = lynx_hare()
    theta = problem.free.box().from_unit(
        torch.rand(1000, 6, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    )
    whole = problem.losses(theta)
    assert torch.equal(problem.losses(theta.flip(0)).flip(0), whole)
    with ThreadPoolExecutor(4) as pool:
        assert torch.equal(torch.cat(list(pool.map(problem.losses, theta.split(500)))), whole)


def test_problem_travels():
    problem = lynx_hare()
    for other in (copy.deepcopy(problem), pickle.loads(pickle.dumps(problem))):
        assert other.loss() == problem.loss()
        other.model.growth.data.fill_(1)
        assert other.loss() > problem.loss()


def test_simulate_keeps_the_order_of_the_rows():
    frame = sysid.simulate(
        decay(outputs=("sum",), observe=lambda k, t, x: x.sum()), torch.tensor([2.0, 0.0, 2.0])
    )
    assert list(frame) == ["t", "x", "y", "sum"]
    np.testing.assert_allclose(frame["sum"], 3 * np.exp([-1, 0, -1]), rtol=1e-7)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda: ode(lambda k, t, x: x[:1], [1.0, 2.0]), r"forward returned shape \[1\].*2 states"),
        (lambda: ode(lambda k, t, x: x, lambda k: k, states=("x", "y")), r"initial returned shape \[1\]"),
        (lambda: ode(lambda k, t, x: None, [1.0, 2.0]), "returned None"),
        (lambda: decay(observe=lambda k, t, x: x[0]), "observe returned shape"),
        (lambda: decay(observe=lambda k, t, x: D.Normal(x[0], 1)), "distribution of shape"),
        (lambda: decay(outputs=("q",)), "Define observe"),
        (lambda: decay(states=("x", "w")), r"'w'.*'t', 'x', 'y'"),
        (lambda: decay(t0=None), "t0 = 0.*t0 = 'first'"),
        (lambda: decay(t0=1.5), "before the model starts"),
        (lambda: decay(t0="last"), "a number or 'first'"),
        (lambda: decay().requires_grad_(False), "no free parameter"),
        (lambda: type(decay()), "Create it first"),
    ],
)
def test_bad_models_name_their_cause(model, message, engine):
    with pytest.raises((ValueError, TypeError, KeyError), match=message):
        sysid.Problem(model(), zeros([1.0, 2.0], "x", "y"), engine=engine)


def test_other_bad_input():
    data, model = zeros([1.0], "x", "y"), decay()
    with pytest.raises(ValueError, match=r"\[candidates, 1\]"):
        sysid.Problem(model, data).losses(torch.ones(3))
    with pytest.raises(ValueError, match="engine must be"):
        sysid.Problem(model, data, engine="fast")
    with pytest.raises(TypeError, match="Drop sd"):
        sysid.Problem(decay(observe=lambda k, t, x: D.Normal(x, 1)), sysid.Data(data.to_frame(), sd={"x": 1}))
    model.k.data.fill_(200)
    with pytest.raises(ValueError, match="'k' is 200, outside"):
        sysid.Problem(model, data)


@pytest.mark.parametrize("engine", ENGINES)
def test_invalid_candidate_fails_although_validation_is_off(engine, monkeypatch):
    monkeypatch.setattr(D.Distribution, "_validate_args", False)
    model = ode(lambda k, t, x: 0 * x, [1.0], observe=lambda k, t, x: D.Poisson(k * x))
    losses = sysid.Problem(model, zeros([1.0]), engine=engine).losses([[2.0], [-1.0]])
    np.testing.assert_allclose(losses, [2, math.inf], rtol=1e-14)
    assert D.Distribution._validate_args is False
