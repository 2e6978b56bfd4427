"""``fit`` on state-space models, judged by their exact likelihoods."""

import io

import numpy as np
import pytest
import torch
from scipy.differentiate import hessian
from scipy.optimize import minimize
from torch.distributions import Normal, Uniform

import torchsysid as sysid
from tests.state_space_problems import STATE_SPACE, Level, level_likelihood, series
from torchsysid.estimation.monitor import Monitor
from torchsysid.estimation.stochastic.curvature import measure_bowl


def walk(rows, step=40.0, seed=0):
    rng = np.random.default_rng(seed)
    return 1120 + rng.normal(0, step, rows).cumsum() + rng.normal(0, 120, rows)


def gap(y, model):
    """The exact log-likelihood that a ``Level`` loses against its maximum."""
    bounds = np.log([(100, 1e6), (10, 1e5)])
    best = minimize(lambda logs: -level_likelihood(y, *np.exp(logs)), [9, 7], bounds=bounds)
    return -best.fun - level_likelihood(y, model.noise.item(), model.walk.item())


@pytest.mark.parametrize("name", STATE_SPACE)
def test_a_hundred_filter_runs_come_close_to_the_exact_maximum(name):
    reference, gaps = STATE_SPACE[name], []
    assert reference.likelihood(reference.y(), *reference.optimum) == pytest.approx(
        reference.maximum, abs=2e-3
    )
    for seed in range(5):
        model = reference.model()
        result = sysid.fit(model, reference.data(), max_evaluations=100, seed=seed)
        gaps.append(reference.gap(model))
        assert (result.evaluations, result.particles) == (100, 1000)
        assert abs(result.log_likelihood - (reference.maximum - gaps[-1])) < 4 * result.log_likelihood_error
    assert np.median(gaps) < 0.1 and max(gaps) < 0.5


def test_standard_errors_match_the_exact_curvature():
    y, model = walk(200), Level()
    result = sysid.fit(model, series(y), particles=4000, seed=0)
    theta = np.array([model.noise.item(), model.walk.item()])
    curvature = hessian(lambda x: -level_likelihood(y, x[0] * theta[0], x[1] * theta[1]), np.ones(2)).ddf
    exact = theta * np.sqrt(np.diag(np.linalg.inv(curvature)))
    assert result.converged and result.agreed == 2 and gap(y, model) < 0.1
    assert [value.item() for value in result.stderr.values()] == pytest.approx(exact, rel=0.2)


@pytest.mark.parametrize("seed", [8, 12])  # these searches end well below the maximum
def test_standard_errors_of_a_lopsided_likelihood_do_not_depend_on_where_the_search_ends(seed):
    reference = STATE_SPACE["omxs30"]
    result = sysid.fit(reference.model(), reference.data(), max_evaluations=100, seed=seed)
    assert result.converged
    assert result.to_frame()["stderr"].tolist() == pytest.approx(reference.stderr, rel=0.2)


class Seasonal(Level):
    """Any wrong period is explained nearly as well by a noisier walk, which makes a wide second optimum."""

    def __init__(self):
        super().__init__()
        self.noise.requires_grad_(False).fill_(120**2)
        self.period, self.size = sysid.Parameter(bounds=(4, 30)), sysid.Parameter(bounds=(0, 800))

    def observe(self, t, x):
        return super().observe(t, x + self.size * torch.sin(2 * torch.pi * t / self.period))


@pytest.mark.parametrize("seed", range(2))
def test_a_narrow_optimum_is_found_beside_a_wide_one(seed):
    y = walk(150) + 160 * np.sin(2 * np.pi * np.arange(150) / 11)
    result = sysid.fit(Seasonal(), series(y), seed=seed)
    assert result.converged and result.params["period"].item() == pytest.approx(11, abs=0.1)


def test_a_noisy_filter_gets_more_particles():
    y, model = walk(200), Level()
    result = sysid.fit(model, series(y), particles=15, seed=0)
    assert result.particles > 60 and result.details["noise"] <= 1.2
    assert result.converged and gap(y, model) < 0.5


def test_a_parameter_on_its_bound_and_one_without_effect_are_marked():
    model = Level()
    model.walk = sysid.Parameter(bounds=(5000, 1e5))
    model.unused = sysid.Parameter(bounds=(0, 1))
    result = sysid.fit(model, series(walk(100, step=10)), seed=0)
    assert result.on_bound == ["walk"] and result.unidentifiable == [["unused"]]
    assert 0 < result.stderr["noise"] < model.noise


class Shifted(sysid.StateSpace):
    """Independent normal measurements with the variance 1.36, around ``mean`` of the parameters."""

    outputs = ("y",)

    def __init__(self, mean, **bounds):
        super().__init__()
        self.mean = mean
        for name, ends in bounds.items():
            setattr(self, name, sysid.Parameter(bounds=ends))

    def initial(self):
        return Normal(0.0, 0.6)

    def transition(self, t, x):
        return self.initial()

    def observe(self, t, x):
        return Normal(x + self.mean(*self.parameters()), 1.0)


SHIFTED = np.random.default_rng(0).normal(2, 1.2, 80)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(("mean", "bounds"), [(torch.mul, (0.3, 5)), (torch.add, (-5, 5))])
def test_a_ridge_is_marked_even_if_it_is_curved_or_ends_on_a_bound(mean, bounds, seed):
    result = sysid.fit(Shifted(mean, p=bounds, q=bounds), series(SHIFTED), particles=400, seed=seed)
    assert result.unidentifiable == [["p", "q"]]


@pytest.mark.parametrize("seed", range(3))
def test_a_parameter_beside_its_bound_is_not_taken_for_one_without_effect(seed):
    model = Shifted(torch.clone, p=(SHIFTED.mean() - 0.03, 9))
    result = sysid.fit(model, series(SHIFTED), particles=400, seed=seed)
    assert not result.unidentifiable
    assert result.on_bound or result.stderr["p"].item() == pytest.approx((1.36 / 80) ** 0.5, rel=0.3)


@pytest.mark.parametrize("method", ["local", "spsa", "random_search"])
def test_the_other_methods_find_the_maximum_too(method):
    y, model = walk(100), Level()
    result = sysid.fit(model, series(y), method=method, seed=0)
    assert result.converged and gap(y, model) < 0.5


@pytest.mark.parametrize("method", ["gpo", "spsa", "random_search"])
@pytest.mark.parametrize("budget", [1, 17])
def test_a_spent_budget_is_not_convergence(method, budget):
    model = Level()
    with torch.no_grad():
        model.noise.fill_(5e5)
    result = sysid.fit(model, series(walk(100)), method=method, max_evaluations=budget, seed=0)
    assert result.evaluations <= budget
    assert not result.converged and "evaluations" in result.message


def test_a_seed_fixes_the_fit_and_the_global_generator_is_left_alone():
    state = torch.get_rng_state()
    a, b, c = (sysid.fit(Level(), series(walk(30)), max_evaluations=30, seed=s) for s in (1, 1, 2))
    assert a.params == b.params != c.params and a.loss == b.loss
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("after", [70, 105])  # in the first search, and early in the second
def test_an_interrupt_keeps_the_estimate_so_far(monkeypatch, after):
    spend = Monitor.spend

    def interrupted(self, count):
        if self.evaluations > after:
            raise KeyboardInterrupt
        spend(self, count)

    monkeypatch.setattr(Monitor, "spend", interrupted)
    y, model = walk(100), Level()
    result = sysid.fit(model, series(y), seed=0)
    assert not result.converged and "interrupted" in result.message and gap(y, model) < 0.5
    assert "interrupted" in str(result)


class Boxed(sysid.StateSpace):
    """Its likelihood is zero wherever no particle comes within ``width`` of a measurement."""

    outputs = ("y",)

    def __init__(self, width):
        super().__init__()
        self.width, self.mean = width, sysid.Parameter(bounds=(-10, 10))

    def initial(self):
        return Normal(self.mean, 1.0)

    def transition(self, t, x):
        return self.initial()

    def observe(self, t, x):
        return Uniform(x - self.width, x + self.width)


def test_particles_are_added_where_all_weights_vanish():
    y = np.random.default_rng(0).normal(3, 1, 30)
    result = sysid.fit(Boxed(0.02), series(y), particles=50, seed=0)
    assert result.converged and result.particles > 500
    assert result.params["mean"].item() == pytest.approx(y.mean(), abs=0.1)
    assert result.stderr["mean"].item() == pytest.approx(30**-0.5, rel=0.25)


def test_a_model_that_fails_everywhere_says_where():
    with pytest.raises(RuntimeError, match="weights of all particles vanished"):
        sysid.fit(Boxed(0.02), series([1000.0, 0.0]), seed=0)


def test_the_plot_has_the_states_of_each_experiment_the_surrogate_and_the_estimates():
    table = {"y": walk(40), "t": [*range(20)] * 2, "experiment": ["$\\no$"] * 20 + ["b"] * 20}
    figure = sysid.fit(Level(), sysid.Data(table), max_evaluations=60, seed=0).plot()
    assert [len(panel.axes) for panel in figure.subfigs] == [2, 2, 2]
    figure.savefig(io.BytesIO())


class Decay(sysid.ODE):
    states = ("y",)

    def __init__(self):
        super().__init__()
        self.start, self.rate = sysid.Parameter(bounds=(0, 10)), sysid.Parameter(bounds=(0.01, 10))

    def initial(self):
        return self.start[None]

    def forward(self, t, x):
        return -self.rate * x


@pytest.mark.parametrize("method", ["gpo", "spsa"])
def test_gpo_and_spsa_fit_an_ode(method):
    t = np.linspace(0, 4, 20)
    data = sysid.Data({"t": t, "y": 3 * np.exp(-0.8 * t) + np.random.default_rng(0).normal(0, 0.05, 20)})
    result = sysid.fit(Decay(), data, method=method, seed=0)
    assert result.converged
    assert result.loss == pytest.approx(sysid.fit(Decay(), data, seed=0).loss, rel=1e-4)


def test_the_curvature_is_found_from_a_wrong_guess_of_its_size():
    generator = torch.Generator().manual_seed(0)
    root = torch.tensor([[1e3, 990, 0], [0, 20, 5], [0, 0, 3]], dtype=torch.float64)

    def loss(x):
        return (x @ root.T).square().sum(1) / 2 + 0.1 * torch.randn(len(x), generator=generator)

    centre = root.new_zeros(3)
    guess, room = 0.1 * torch.eye(3).double(), centre + 10
    bowl = measure_bowl(loss, centre, loss(centre.expand(20, 3)), guess, room, 1.0, 200, generator)
    torch.testing.assert_close(root @ bowl.covariance @ root.T, torch.eye(3).double(), atol=0.1, rtol=0)
    assert bowl.gain < 0.01
