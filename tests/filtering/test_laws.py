"""The distributions that a model may draw from and be measured by, against SciPy."""

import numpy as np
import pytest
import scipy.stats as st
import torch
from torch import distributions as dist

import torchsysid as sysid
from tests.filtering.linear_gaussian import Adapted, Bootstrap, repeated
from tests.filtering.particle_checks import (
    CASES,
    DRAWS,
    Drawn,
    Epidemic,
    check_bookkeeping,
    check_draws,
    history_of,
)

engines = pytest.mark.parametrize("engine", ["compiled", "torch"])
COVARIANCE = [[2.0, 0.5], [0.5, 1.0]]


@pytest.mark.parametrize("name", DRAWS)
def test_compiled_draws_follow_their_law(name):
    check_draws(name, 300_000)


@pytest.mark.parametrize("name", [name for name in DRAWS if "000000" not in name])
def test_torch_draws_follow_their_law(name):
    # torch cannot batch its Beta sampler, so that one runs in a loop.
    check_draws(name, 200 if name.startswith("Beta") else 20_000, engine="torch")


@engines
def test_certain_counts_are_exact(engine):
    def law(one):
        counts = dist.Binomial(one * torch.tensor([0, 7, 7, 1e6]), torch.tensor([0.5, 0, 1, 1])).sample()
        return torch.cat([counts, dist.Poisson(0 * one).sample()[None]])

    draws = history_of(Drawn(law), sysid.Data({"y": [0.0]}, time=None), engine=engine).history[0, 0, 2:]
    assert (torch.tensor([0, 0, 7, 1e6, 0]) == draws.T).all()


@engines
def test_two_draws_of_one_law_are_independent(engine):
    model = Drawn(lambda one: dist.Poisson(30 * one).sample() - dist.Poisson(30 * one).sample())
    draws = history_of(model, sysid.Data({"y": [0.0]}, time=None), particles=20_000, engine=engine).history
    assert draws[0, 0, 2].var().item() == pytest.approx(60, rel=0.05)


#: For a state of 1.5: the law, its truth, and a measurement.
MEASUREMENTS = {
    "Normal": (lambda x: dist.Normal(1, 2 * x.exp()), st.norm(1, 2 * np.exp(1.5)), 0.3),
    "LogNormal": (lambda x: dist.LogNormal(x, 0.5), st.lognorm(0.5, scale=np.exp(1.5)), 3.0),
    "StudentT": (lambda x: dist.StudentT(2 * x, x, 2), st.t(3, 1.5, 2), -4.0),
    "Laplace": (lambda x: dist.Laplace(x, x), st.laplace(1.5, 1.5), 0.3),
    "Uniform": (lambda x: dist.Uniform(x - 1, x + 2), st.uniform(0.5, 3), 1.0),
    "Gamma": (lambda x: dist.Gamma(x, 2), st.gamma(1.5, scale=0.5), 0.3),
    "Poisson": (lambda x: dist.Poisson(x.exp()), st.poisson(np.exp(1.5)), 7),
    "Binomial": (lambda x: dist.Binomial(20 * x, 0.25), st.binom(30, 0.25), 9),
    "NegativeBinomial": (lambda x: dist.NegativeBinomial(x, 0.75), st.nbinom(1.5, 0.25), 4),
    "Bernoulli": (lambda x: dist.Bernoulli(logits=x), st.bernoulli(1 / (1 + np.exp(-1.5))), 0),
    "Categorical": (lambda x: dist.Categorical(torch.stack([x, x / 3])), st.bernoulli(0.25), 1),
    "Beta": (lambda x: dist.Beta(x, 2), st.beta(1.5, 2), 0.3),
    "Exponential": (lambda x: dist.Exponential(x), st.expon(scale=1 / 1.5), 0.3),
    "Cauchy": (lambda x: dist.Cauchy(x, 2), st.cauchy(1.5, 2), 0.3),
    "MultivariateNormal": (
        lambda x: dist.MultivariateNormal(x.expand(2), x * torch.tensor(COVARIANCE)),
        st.multivariate_normal([1.5, 1.5], 1.5 * np.array(COVARIANCE)),
        [0.3, 2.0],
    ),
}


@engines
@pytest.mark.parametrize("name", MEASUREMENTS)
def test_a_known_state_gives_the_exact_density(name, engine):
    law, truth, y = MEASUREMENTS[name]
    model = Drawn(lambda one: 1.5 * one)
    model.observe, model.outputs = lambda t, x: law(x), ("a", "b")[: np.size(y)]
    table = {output: [value, np.nan, value] for output, value in zip(model.outputs, np.ravel(y), strict=True)}
    result = sysid.particle_filter(model, sysid.Data(table, time=None), particles=5, engine=engine)
    exact = truth.logpdf(y) if hasattr(truth, "logpdf") else truth.logpmf(y)
    assert result.row_log_likelihoods.tolist() == pytest.approx([exact, 0, exact], abs=1e-11)


@engines
@pytest.mark.parametrize("kind", [Bootstrap, Adapted])
def test_weights_and_parents_are_those_of_the_textbook(kind, engine):
    check_bookkeeping(kind, 203, engine=engine)


def test_the_engines_agree_on_an_epidemic():
    a, b = (repeated(Epidemic(), CASES, 30, engine=engine) for engine in ("compiled", "torch"))
    for ours, theirs in ((a.log_likelihood, b.log_likelihood), (a.mean[:, 1:], b.mean[:, 1:])):
        assert ((ours.mean(0) - theirs.mean(0)).abs() < 5 * ((ours.var(0) + theirs.var(0)) / 30).sqrt()).all()
