import numpy as np
import pandas as pd
import pytest
import torch
from torch import distributions as dist

import torchsysid as sysid
from tests.results.linear import Line, Regression, fitted_line, line_table, regression
from tests.results.test_standard_errors import subjects_table
from torchsysid.estimation.simulation import Simulator
from torchsysid.estimation.uncertainty.noise import Noise
from torchsysid.ode.solver import settings_for


def assert_bands(predicted, design, truth):
    mean, variance = design @ truth.estimate, ((design @ truth.covariance) * design).sum(axis=1)
    for column, spread in (("y", variance), ("y_prediction", variance + truth.variance)):
        np.testing.assert_allclose(
            predicted[f"{column}_upper"], mean + truth.quantile * spread**0.5, atol=1e-5
        )
        np.testing.assert_allclose(
            predicted[f"{column}_lower"], mean - truth.quantile * spread**0.5, atol=1e-5
        )


def test_bands_at_new_times_are_those_of_regression():
    table, times = line_table(), np.array([30.0, 0, 6.5])
    assert_bands(fitted_line(table).predict(times), np.vander(times, 2, increasing=True), regression(table))
    assert list(fitted_line(table).predict(times, level=None)) == ["t", "y"]


def test_bands_of_each_experiment_use_its_own_parameters():
    table, new = subjects_table(3), {"experiment": [2, 0, 2], "t": np.array([9.0, 1, 3])}
    result = sysid.fit(Line(range(3)), sysid.Data(table), method="local")
    designs = [np.column_stack([np.eye(3)[rows["experiment"]], rows["t"]]) for rows in (table, new)]
    assert_bands(result.predict(sysid.Data(new)), designs[1], Regression(designs[0], table["y"]))


class Driven(sysid.ODE):
    states, inputs = ("y",), ("u", "v")

    def __init__(self):
        super().__init__()
        self.gains = sysid.Parameter(bounds=(0, [5, 5]))

    def initial(self, u):
        return torch.zeros(1)

    def forward(self, t, x, u):
        return (self.gains * u).sum().reshape(1)


def test_a_prediction_is_unbounded_only_where_new_inputs_leave_what_the_data_showed():
    t = np.arange(8.0)
    y = 3 * t + np.random.default_rng(0).normal(0, 0.1, 8)
    result = sysid.fit(Driven(), sysid.Data({"t": t, "u": 1, "v": 1, "y": y}), seed=0)
    alike = result.predict(sysid.Data({"t": t, "u": 2, "v": 2}))
    assert_bands(alike, 2 * t[:, None], Regression(t[:, None], y))
    assert np.isinf(result.predict(sysid.Data({"t": t, "u": 2, "v": 0}))["y_upper"][1:]).all()


def test_dates_count_from_the_first_date_of_the_fit():
    table = line_table(rows=20)
    frame = pd.DataFrame({"t": pd.date_range("2024-03-01", periods=20), "y": table["y"]})
    result = sysid.fit(Line(), sysid.Data(frame[:12]), method="local")
    expected = float(result.params["start"]) + float(result.params["slope"]) * np.arange(12, 20)
    predicted = result.predict(sysid.Data(frame[12:]))
    np.testing.assert_allclose(predicted["y"], expected)
    assert predicted["t"].tolist() == frame["t"][12:].tolist()
    assert result.predict(frame["t"][15:16])["y"][0] == pytest.approx(expected[3])
    assert result.rmse(sysid.Data(frame[12:]))["y"] == pytest.approx(
        np.sqrt(np.mean((table["y"][12:] - expected) ** 2))
    )


def test_bare_times_do_not_move_the_start_of_a_model_that_starts_at_its_first_row():
    model = Line()
    model.t0 = "first"
    result = sysid.fit(model, sysid.Data(line_table()), method="local")
    assert result.predict([20.0])["y"].tolist() == pytest.approx(
        [regression(line_table()).estimate @ [1, 20]]
    )


def test_a_prediction_band_takes_the_known_deviation():
    result = sysid.fit(Line(), sysid.Data(line_table(), sd={"y": 2.0}), method="local")
    row = result.predict([5.0]).iloc[0]
    added = (row["y_prediction_upper"] - row["y"]) ** 2 - (row["y_upper"] - row["y"]) ** 2
    assert added == pytest.approx((1.959964 * 2) ** 2)


class Halved(dist.Normal):
    """Its inherited quantiles are not those of its draws."""

    def sample(self, sample_shape=()):
        return (self.loc + super().sample(sample_shape)) / 2


LAWS = {
    "normal": lambda t, x: dist.Normal(x, 0.1 * x),
    "counts": lambda t, x: [dist.Poisson(40 * x), dist.NegativeBinomial(50.0, logits=x.log())],
    "trials": lambda t, x: [dist.Binomial(500, 1 / x), dist.Bernoulli(1 / x)],
    "skewed": lambda t, x: [dist.Gamma(9.0, x), dist.Beta(x, 7.0), dist.LogNormal(x / 9, 0.2)],
    "heavy": lambda t, x: dist.StudentT(6.0, x, 0.5),
    "joint": lambda t, x: dist.MultivariateNormal(x.repeat(2), torch.tensor([[1, 0.5], [0.5, 4]])),
    "falling": lambda t, x: dist.TransformedDistribution(dist.Exponential(x), dist.AffineTransform(x, -1.0)),
    "changing": lambda t, x: dist.Normal(x, 1.0) if t > 1.5 else dist.Laplace(x, 0.2),
    "the user's": lambda t, x: Halved(x, 1.0),
}


@pytest.mark.parametrize("observe", LAWS.values(), ids=LAWS)
def test_quantiles_and_draws_are_those_of_torchs_own_samples(observe):
    def samples(t):
        laws = observe(t, torch.tensor([2.0 + t]))
        parts = [
            law.sample((40_000,)).reshape(40_000, -1) for law in (laws if type(laws) is list else [laws])
        ]
        return torch.cat(parts, dim=1).numpy()

    with torch.random.fork_rng():
        torch.manual_seed(0)
        truth = np.stack([samples(t) for t in (3, 1, 2)], axis=1)
    model, theta = Line(), torch.tensor([2.0, 1.0], dtype=torch.float64)
    model.observe, model.outputs = observe, tuple("abc"[: truth.shape[2]])
    simulator = Simulator(model, sysid.Data({"t": [3, 1, 2]}), "torch", settings_for(1e-8, None, 1000))
    noise, shares = Noise(simulator, theta, simulator(theta[None])[0][0]), np.array([0.1, 0.9])
    draws, expected = noise.draws(40_000, 0), np.quantile(truth, shares, axis=0)
    for found in noise.quantiles(shares), np.quantile(draws, shares, axis=0):
        assert (np.abs(found - expected) < 0.2 * truth.std(axis=0)).all()
    assert abs(np.corrcoef(draws[:, 0, 0], draws[:, 2, 0])[0, 1]) < 0.03
