import math

import numpy as np
import pytest
from scipy import optimize, stats
from torch.distributions import Normal, Uniform

import torchsysid as sysid
from tests.results.test_long_fits import interrupt_at, outcome


class Shifted(sysid.StateSpace):
    """Independent states, so that the measurements are normal with the variance 1 + scale^2."""

    outputs = ("y",)

    def __init__(self):
        super().__init__()
        self.mean = sysid.Parameter(bounds=(-5, 5))
        self.scale = sysid.Parameter(bounds=(0.3, 5))

    def initial(self):
        return Normal(self.mean, 1.0)

    def transition(self, t, x):
        return self.initial()

    def observe(self, t, x):
        return Normal(x, self.scale)


Y = np.random.default_rng(0).normal(1, 2, 60)
DATA = sysid.Data({"y": Y}, time=None)
ERROR = Y.std() / math.sqrt(len(Y))


@pytest.fixture(scope="module")
def result():
    return sysid.fit(Shifted(), DATA, seed=0)


def test_the_report_is_that_of_the_exact_likelihood(result, tmp_path):
    assert result.log_likelihood == pytest.approx(stats.norm.logpdf(Y, Y.mean(), Y.std()).sum(), abs=0.4)
    assert result.aic == 4 - 2 * result.log_likelihood
    assert result.stderr["mean"] == pytest.approx(ERROR, rel=0.25)
    assert "Monte Carlo error" in str(result) and "1,000 particles" in str(result)
    result.save(tmp_path / "fit")
    loaded = sysid.load(tmp_path / "fit", Shifted())
    assert str(loaded) == str(result) and loaded.plot().axes and loaded.plot(DATA).axes


def test_the_profile_is_that_of_the_exact_likelihood(result):
    reach = optimize.brentq(lambda d: len(Y) * math.log1p(d**2 / Y.var()) - stats.chi2.ppf(0.95, 1), 0, 5)
    assert result.profile("mean").interval == pytest.approx(
        Y.mean() + reach * np.array([-1, 1]), abs=0.4 * ERROR
    )


def test_the_bootstrap_refits_simulated_records(result):
    means = result.bootstrap(4, seed=0).samples["mean"].numpy()
    assert (np.abs(means - Y.mean()) < 5 * ERROR).all() and means.std() > 0.1 * ERROR


class Walk(Shifted):
    def transition(self, t, x):
        return Normal(x, 1.0)


@pytest.mark.parametrize("scale", [1, 0.02])
def test_predictions_are_kalmans_one_step_ahead(scale):
    rng, model = np.random.default_rng(0), Walk()
    y = rng.normal(size=40).cumsum() + scale * rng.normal(size=40)
    y[-4:] = np.nan
    model.scale = sysid.Parameter(scale).requires_grad_(False)
    predicted = sysid.fit(model, sysid.Data({"y": y}, time=None), seed=0).predict()
    mean, variance, truth = model.mean.item(), 1.0, []
    for value in y:
        truth.append((mean, 1.96 * math.sqrt(variance + scale**2)))
        gain = 0 if np.isnan(value) else variance / (variance + scale**2)
        mean, variance = mean + gain * np.nan_to_num(value - mean), (1 - gain) * variance + 1
    means, reaches = np.array(truth).T
    assert np.sqrt(np.mean((predicted["y"] - means) ** 2)) < 0.12  # of one filter of 2,000 particles
    widths = (predicted["y_prediction_upper"] - predicted["y_prediction_lower"]) / 2
    np.testing.assert_allclose(widths[3:], reaches[3:], rtol=0.07)


def test_a_noisy_fit_resumes_to_the_unbroken_answer(result, tmp_path):
    assert not sysid.fit(
        Shifted(), DATA, seed=0, checkpoint=tmp_path / "c", callback=interrupt_at(5)
    ).converged
    assert outcome(sysid.fit(Shifted(), DATA, checkpoint=tmp_path / "c")) == outcome(result)


class Sensed(sysid.StateSpace):
    """A level that never changes, seen through a gain that is an input, with bounded noise."""

    outputs, inputs = ("y",), ("gain",)

    def __init__(self):
        super().__init__()
        self.width = sysid.Parameter(0.5, bounds=(0.49, 0.51))

    def initial(self, u):
        return Uniform(0.0, 10.0)

    def transition(self, t, x, u):
        return x

    def observe(self, t, x, u):
        return Uniform(u[0] * x + t - self.width, u[0] * x + t + self.width)


@pytest.mark.parametrize("engine", ["compiled", "torch"])
def test_predictions_use_each_rows_own_input_and_pass_over_an_impossible_measurement(engine):
    fitted = sysid.Data({"t": [0, 1], "gain": 1, "y": [3, 4]})
    result = sysid.fit(Sensed(), fitted, seed=0, max_evaluations=20, engine=engine)
    table = {
        "experiment": list("abaab"),
        "t": [2, 0, 0, 1, 1],
        "gain": [3, 1, 1, 2, 2],
        "y": [0, 8, 3, 99, np.nan],
    }
    predicted = result.predict(sysid.Data(table))
    np.testing.assert_allclose(predicted["x"], [3, 5, 5, 3, 8], atol=0.2)
    np.testing.assert_allclose(predicted["y"], [11, 5, 5, 7, 17], atol=0.3)
    np.testing.assert_allclose(predicted["y_upper"], [12.425, 9.75, 9.75, 7.95, 17.95], atol=0.15)
