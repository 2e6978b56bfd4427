"""Distributions beyond torch's plain ones, from the loss through to the result."""

import math

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy import stats
from torch import distributions as dist

import torchsysid as sysid
from tests.results.linear import Line, flat, line_table, regression

T = np.arange(1.0, 13)
MEAN = 2 + 0.5 * T
TABLE = {"t": T, "p": line_table()["y"], "q": np.random.default_rng(1).poisson(MEAN) + 1.0}
ENGINES = pytest.mark.parametrize("engine", ["compiled", "torch"])


class OnlyDensity(dist.Distribution):
    def __init__(self, centre):
        self.centre = centre
        super().__init__(centre.shape, validate_args=False)

    def log_prob(self, value):
        return -0.5 * (value - self.centre) ** 2 - 0.5 * math.log(2 * math.pi)


class Tempered(dist.MultivariateNormal):
    def log_prob(self, value):
        return 0.5 * super().log_prob(value)


class Censored(dist.LogNormal):
    def log_prob(self, value):
        return torch.where(value > 0, super().log_prob(value.clamp(min=0.1)), self.cdf(torch.ones(1)).log())


def observing(law, names=("p", "q")):
    class Observed(Line):
        outputs = names

        def observe(self, t, x):
            return law(t, x)

    model = Observed()
    model.load_state_dict({"start": torch.tensor(2.0), "slope": torch.tensor(0.5)})
    return model


def with_cell(name, row, value):
    return sysid.Data(TABLE | {name: np.where(np.arange(12) == row, value, TABLE[name])})


def normal_and_counts(t, x):
    return dist.Normal(x[0], 0.3), dist.Poisson(x)


@ENGINES
def test_a_law_for_each_output(engine):
    loss = sysid.Problem(observing(normal_and_counts), with_cell("q", 3, np.nan), engine=engine).loss()
    counts = np.delete(stats.poisson.logpmf(TABLE["q"], MEAN), 3)
    assert_allclose(loss.item(), -stats.norm.logpdf(TABLE["p"], MEAN, 0.3).sum() - counts.sum())


def test_a_law_for_each_output_predicts_and_bootstraps():
    result = sysid.fit(observing(normal_and_counts), sysid.Data(TABLE), method="local")
    predicted = result.predict()
    assert_allclose(predicted.q, flat(result.params) @ [T**0, T])
    assert_allclose(predicted.q_prediction_upper, stats.poisson.ppf(0.975, predicted.q), atol=1.1)
    assert_allclose(predicted.p_prediction_upper - predicted.p, 0.65, atol=0.1)
    low, high = result.bootstrap(100, seed=0).interval("slope")
    assert high - low == pytest.approx(2 * 1.96 * result.stderr["slope"].item(), rel=0.3)


class Steady(sysid.StateSpace):
    outputs = ("p", "q")

    def __init__(self):
        super().__init__()
        self.level = sysid.Parameter(5.0, bounds=(1, 10))

    def initial(self):
        return self.level

    def transition(self, t, x):
        return x

    def observe(self, t, x):
        return [OnlyDensity(x), dist.Poisson(x)]


@ENGINES
def test_a_state_space_model_takes_a_list_and_names_an_impossible_cell(engine):
    loss = sysid.Problem(Steady(), sysid.Data(TABLE), engine=engine, particles=16).loss()
    expected = stats.norm.logpdf(TABLE["p"], 5) + stats.poisson.logpmf(TABLE["q"], 5)
    assert_allclose(loss.item(), -expected.sum())
    with pytest.raises(ValueError, match=r"column 'q', row 7: 2\.5 is impossible under Poisson"):
        sysid.Problem(Steady(), with_cell("q", 7, 2.5), engine=engine)


@ENGINES
def test_a_law_with_only_a_density_is_fitted(engine):
    model, truth = observing(lambda t, x: OnlyDensity(x), ("p",)), regression(line_table())
    result = sysid.fit(model, sysid.Data(TABLE), method="local", engine=engine)
    assert_allclose(flat(result.params), truth.estimate, rtol=1e-4)
    assert_allclose(flat(result.stderr), truth.stderr / truth.variance**0.5, rtol=1e-3)
    assert "slope" in str(result)
    with pytest.raises(TypeError, match="Give it a property mean"):
        result.predict()


@ENGINES
def test_the_density_of_a_subclass_counts(engine):
    model = observing(lambda t, x: Tempered(x.expand(2), torch.eye(2)))
    expected = -0.5 * stats.norm.logpdf([TABLE["p"], TABLE["q"]], MEAN).sum()
    assert_allclose(sysid.Problem(model, sysid.Data(TABLE), engine=engine).loss().item(), expected)
    with pytest.raises(ValueError, match=r"column 'q', row 3: .* needs whole rows"):
        sysid.Problem(model, with_cell("q", 3, np.nan), engine=engine)


@ENGINES
@pytest.mark.parametrize(
    ("law", "value"),
    [
        (lambda t, x: dist.Poisson(x), 2.5),
        (lambda t, x: dist.Independent(dist.LogNormal(x, 1), 1), 0),
        (lambda t, x: dist.Binomial(50, logits=x), -1),
    ],
)
def test_an_impossible_measurement_is_named(engine, law, value):
    with pytest.raises(ValueError, match=f"column 'q', row 4: {value} is impossible"):
        sysid.Problem(observing(law, ("q",)), with_cell("q", 4, value), engine=engine)


@pytest.mark.parametrize(
    "law",
    [
        lambda t, x: Censored(x.log(), 1),
        lambda t, x: dist.LogNormal(x.log(), 1) if t < 3 else dist.Normal(x, 1),
    ],
)
def test_a_measurement_that_its_own_law_allows_is_taken(law):
    assert sysid.Problem(observing(law, ("q",)), with_cell("q", 4, 0), engine="torch").loss().isfinite()


def test_a_mixture_predicts_plots_and_bootstraps():
    def law(t, x):
        parts = dist.Normal(x[:, None], torch.tensor([0.3, 3.0]))
        return dist.MixtureSameFamily(dist.Categorical(torch.tensor([0.8, 0.2])), parts)

    result = sysid.fit(observing(law, ("p",)), sysid.Data(TABLE), method="local")
    predicted = result.predict()
    assert_allclose(predicted.p_prediction_upper - predicted.p, 3 * stats.norm.ppf(0.875), rtol=0.15)
    low, high = result.bootstrap(30, seed=0).interval("slope")
    assert low < 0.5 < high and result.plot().axes


@ENGINES
def test_a_dict_from_forward_is_explained(engine):
    class Named(Line):
        def forward(self, t, x):
            return {"y": self.slope}

    with pytest.raises(TypeError, match=r"forward returned a dict.*order of states"):
        sysid.Problem(Named(), sysid.Data(line_table()), engine=engine)


def test_a_state_space_model_with_a_list_predicts():
    class Both(Steady):
        def observe(self, t, x):
            return dist.Normal(x, 1), dist.Poisson(2 * x)

    result = sysid.fit(Both(), sysid.Data(TABLE), seed=0, particles=200)
    predicted, level = result.predict(), result.params["level"].item()
    assert_allclose(predicted[["p", "q"]], np.tile([level, 2 * level], (12, 1)))
    assert_allclose(predicted.p_prediction_upper - level, 2, atol=0.4)
