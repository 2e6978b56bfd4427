import math
import threading
import tracemalloc

import numpy as np
import pytest
import torch
from scipy import stats
from torch.distributions import Laplace, Normal, StudentT

import torchsysid as sysid
from tests.problems import NIST, REAL, SMALL, nist_certified
from tests.results.linear import Line, Regression, fitted_line, flat, line_table, regression


@pytest.mark.parametrize("start", ["start1", "start2"])
@pytest.mark.parametrize("name", NIST)
def test_nist_estimates_match_to_six_digits_and_errors_to_four(name, start):
    certified, model = nist_certified(name), NIST[name].model()
    model.load_state_dict(
        {key: torch.tensor(float(value)).double() for key, value in certified[start].items()}
    )
    result = sysid.fit(model, NIST[name].data(), method="local", rtol=1e-12)
    assert result.converged
    np.testing.assert_allclose(flat(result.params), certified["value"], rtol=5e-7)
    np.testing.assert_allclose(flat(result.stderr), certified["sd"], rtol=5e-5)


@pytest.mark.parametrize("engine", ["compiled", "torch"])
def test_the_report_of_a_line_is_that_of_regression(engine):
    table = line_table()
    result, truth = fitted_line(table, engine=engine), regression(table)
    np.testing.assert_allclose(result.covariance, truth.covariance, rtol=1e-5)
    np.testing.assert_allclose(result.to_frame()[["lower", "upper"]], truth.intervals, rtol=1e-5)
    assert result.correlation.loc["start", "slope"] == pytest.approx(
        truth.covariance[0, 1] / truth.stderr.prod()
    )
    errors = table["y"] - truth.estimate[0] - truth.estimate[1] * table["t"]
    log_likelihood = stats.norm.logpdf(errors, scale=errors.std()).sum()
    assert result.log_likelihood == pytest.approx(log_likelihood)
    assert result.aic == pytest.approx(6 - 2 * log_likelihood)
    assert result.bic == pytest.approx(3 * math.log(12) - 2 * log_likelihood)
    assert result.rmse() == {"y": pytest.approx(errors.std())}


def test_known_deviations_are_not_estimated_again():
    table = line_table() | {"s": np.linspace(0.1, 2, 12)}
    result = sysid.fit(Line(), sysid.Data(table, sd={"y": "s"}), method="local")
    truth = Regression(
        np.vander(table["t"], 2, increasing=True) / table["s"][:, None], table["y"] / table["s"]
    )
    np.testing.assert_allclose(flat(result.stderr), truth.stderr / truth.variance**0.5)
    mean = truth.estimate[0] + truth.estimate[1] * table["t"]
    assert result.log_likelihood == pytest.approx(stats.norm.logpdf(table["y"], mean, table["s"]).sum())


def subjects_table(count):
    rng, t = np.random.default_rng(0), np.tile([1.0, 2, 4, 5], count)
    y = rng.normal(size=count).repeat(4) + 0.5 * t + 0.1 * rng.normal(size=len(t))
    return {"experiment": np.arange(count).repeat(4), "t": t, "y": y}


def test_parameters_for_each_experiment_get_the_errors_of_the_whole_regression():
    table = subjects_table(5)
    result = sysid.fit(Line([4, 3, 2, 1, 0, "absent"]), sysid.Data(table), method="local")
    truth = Regression(np.column_stack([np.eye(5)[::-1][table["experiment"]], table["t"]]), table["y"])
    seen = [0, 1, 2, 3, 4, 6]
    np.testing.assert_allclose(result.covariance.iloc[seen, seen], truth.covariance, rtol=1e-6)
    assert result.unidentifiable == [["start[5]"]]


def test_standard_errors_of_many_subjects_need_no_square_matrix():
    data = sysid.Data(subjects_table(2000))
    result = sysid.fit(Line(data.experiments), data, method="local")
    fitted_line().to_frame()  # imports
    tracemalloc.start()
    text, peak = str(result), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2001**2 * 8 / 4
    assert result.stderr["start"].shape == (2000,) and result.stderr["start"].isfinite().all()
    assert "and 1961 more" in text


class Robust(Line):
    def __init__(self, subjects=None, law=lambda mean, scale: StudentT(3.0, mean, scale)):
        super().__init__(subjects)
        self.scale, self.law = sysid.Parameter(0.3, bounds=(0.01, 10)), law

    def observe(self, t, x):
        return self.law(x, self.scale)


@pytest.mark.parametrize("subjects", [None, range(3)])
def test_a_likelihood_uses_the_observed_information(subjects):
    table = subjects_table(3)
    result = sysid.fit(Robust(subjects), sysid.Data(table), method="local")
    t, y = torch.tensor(table["t"]), torch.tensor(table["y"])

    def loss(theta):
        return (
            -StudentT(3.0, theta[table["experiment"] * bool(subjects)] + theta[-2] * t, theta[-1])
            .log_prob(y)
            .sum()
        )

    hessian = torch.autograd.functional.hessian(loss, torch.tensor(flat(result.params)))
    np.testing.assert_allclose(flat(result.stderr), hessian.inverse().diagonal().sqrt(), rtol=1e-4)


def test_boehms_errors_are_those_of_its_profiles_though_fishers_are_many_times_larger():
    reference = REAL["boehm"]
    result = sysid.fit(reference.solved(), reference.data(), method="local")
    lower, upper = result.profile("k_deg", level=0.3).interval
    assert result.stderr["k_deg"] == pytest.approx((upper - lower) / (2 * stats.norm.ppf(0.65)), rel=0.05)


def test_the_kinks_of_a_laplace_likelihood_give_no_false_precision():
    table = line_table(rows=41)
    result = sysid.fit(Robust(law=Laplace), sysid.Data(table), seed=0)
    ratios = flat(result.stderr)[:2] / regression(table).stderr
    assert (ratios > 0.5).all() and (ratios < 2).all()


def test_tclab_is_not_identifiable():
    reference = REAL["tclab_step"]
    result = sysid.fit(reference.model(), reference.data(), seed=0)
    assert result.unidentifiable == [["Ub", "CH", "CS"]]  # the gain alone determines Ua
    assert [name for name, error in result.stderr.items() if error.isfinite()] == ["Ua"]
    assert "Not identifiable: Ub, CH, CS" in str(result)


def test_methanols_three_zeros_are_on_their_bounds():
    reference = SMALL["methanol"]
    result = sysid.fit(reference.model(), reference.data(), seed=0)
    assert result.on_bound == ["p[2]", "p[3]", "p[4]"] and not result.unidentifiable
    assert result.stderr["p"].isnan().tolist() == [False, False, True, True, True]
    assert str(result).count("on its lower bound") == 3


class Product(Line):
    def __init__(self, unit=1.0, subjects=None):
        super().__init__(subjects, unit)
        self.slope.data.fill_(1 / unit)
        self.factor = sysid.Parameter(bounds=(0.1, 10))
        self.unused = sysid.Parameter(bounds=(0, 1))

    def forward(self, t, x):
        return self.factor * super().forward(t, x)


@pytest.mark.parametrize(("unit", "engine"), [(1e-12, "auto"), (1e12, "auto"), (1, "torch")])
def test_marks_do_not_depend_on_units(unit, engine):
    table, options = line_table(), {"method": "local", "engine": engine}
    truth, data = regression(table), sysid.Data(table)
    plain = sysid.fit(Line(unit=unit), data, **options)
    assert not plain.on_bound and not plain.unidentifiable
    assert plain.stderr["slope"] * unit == pytest.approx(truth.stderr[1], rel=1e-5)
    assert sysid.fit(Line(unit=unit, slopes=(0, 0.2)), data, **options).on_bound == ["slope"]
    product = sysid.fit(Product(unit), data, **options)
    assert product.unidentifiable == [["slope", "factor"], ["unused"]]
    assert product.stderr["start"] == pytest.approx(truth.stderr[0], rel=1e-5)


def test_a_ridge_that_ends_on_a_bound_is_still_a_ridge():
    model = Product()
    model.load_state_dict({**model.state_dict(), "factor": torch.tensor(10.0)})
    model.start.data.fill_(regression(line_table()).estimate[0])
    model.slope.data.fill_(regression(line_table()).estimate[1] / 10)
    result = sysid.fit(model, sysid.Data(line_table()), method="local")
    assert "factor" in result.on_bound and result.stderr["slope"] == math.inf


def test_a_fit_with_nothing_left_over_says_so():
    result = fitted_line(line_table(rows=2))
    assert np.isnan(flat(result.stderr)).all() and "Give sd" in str(result)


class Closed(Line):
    def __init__(self):
        super().__init__()
        self.rate = lambda: self.slope * self.unit

    def forward(self, t, x):
        return self.rate() * torch.ones(1)


class Locked(Line):
    def __init__(self):
        super().__init__()
        self.lock = threading.Lock()


@pytest.mark.parametrize("engine", ["compiled", "torch"])
def test_a_result_outlives_changes_to_the_model(engine):
    model, table = Line(), line_table()
    result, truth = sysid.fit(model, sysid.Data(table), method="local", engine=engine), regression(table)
    model.unit = 3.0
    model.start.requires_grad_(False)
    sysid.fit(model, sysid.Data(line_table(slope=-1)), method="local")
    np.testing.assert_allclose(flat(result.params), truth.estimate, rtol=1e-6)
    np.testing.assert_allclose(flat(result.stderr), truth.stderr, rtol=1e-5)
    assert result.predict([10.0])["y"][0] == pytest.approx(truth.estimate @ [1, 10])


@pytest.mark.parametrize("kind", [Closed, Locked])
def test_a_model_that_cannot_be_copied_still_has_bands(kind):
    result = sysid.fit(kind(), sysid.Data(line_table()), method="local")
    np.testing.assert_allclose(result.predict([20.0]), fitted_line().predict([20.0]), rtol=1e-6)


def test_a_changed_global_is_never_used_silently():
    class Global(Line):
        def forward(self, t, x):
            return gain * super().forward(t, x)

    gain = 1.0
    result = sysid.fit(Global(), sysid.Data(line_table()), method="local")
    gain = 2.0
    assert str(result).replace("Global", "Line") == str(fitted_line())
    with pytest.raises(RuntimeError, match="no longer gives the loss"):
        result.predict([1.0])


def test_a_normal_likelihood_agrees_with_least_squares():
    result, plain = sysid.fit(Robust(law=Normal), sysid.Data(line_table()), method="local"), fitted_line()
    assert (result.log_likelihood, result.aic) == pytest.approx((plain.log_likelihood, plain.aic))
