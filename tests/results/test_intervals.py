import math

import numpy as np
import pytest
import torch
from scipy import optimize, stats
from torch.distributions import Poisson

import torchsysid as sysid
from tests.problems import NIST, REAL
from tests.results.linear import Line, Regression, fitted_line, flat, line_table, regression
from tests.results.test_standard_errors import Product, subjects_table


@pytest.mark.parametrize("engine", ["compiled", "torch"])
def test_the_profile_of_a_line_is_its_t_interval(engine):
    table = line_table()
    profile = fitted_line(table, engine=engine).profile("slope")
    assert profile.interval == pytest.approx(regression(table).intervals[1], rel=1e-5)
    assert profile.open == (False, False) and profile.better is None


def test_a_curved_profile_ends_where_scipy_finds_the_f_quantile():
    data = NIST["boxbod"].data()
    result = sysid.fit(NIST["boxbod"].model(), data, seed=0)
    level = result.loss * (1 + stats.f.ppf(0.95, 1, 4) / 4)

    def excess(b2):  # b1 is linear
        return np.linalg.lstsq(1 - np.exp(-b2 * data.times[:, None]), data.column("y"))[1][0] - level

    truth = optimize.brentq(excess, 0.05, 0.55), optimize.brentq(excess, 0.55, 5)
    assert result.profile("b2").interval == pytest.approx(truth, rel=1e-3)


def test_a_profile_moves_the_other_experiments_too():
    table = subjects_table(4)
    profiles = sysid.fit(Line(range(4)), sysid.Data(table), method="local").profiles()
    truth = Regression(np.column_stack([np.eye(4)[table["experiment"]], table["t"]]), table["y"])
    np.testing.assert_allclose(profiles.to_frame()[["lower", "upper"]], truth.intervals, atol=1e-5)


def test_ends_that_the_data_leave_open_are_open():
    result = sysid.fit(Product(), sysid.Data(line_table()), method="local")
    profiles = result.profiles(["factor", "unused", "slope"])
    assert all(profile.interval == (-math.inf, math.inf) for profile in profiles.values())
    assert "only the bound of factor" in profiles["slope"].message
    bounded = sysid.fit(Line(slopes=(0, 1)), sysid.Data(line_table(slope=0.02)), method="local").profile(
        "slope"
    )
    assert bounded.open == (True, False) and "open" in repr(bounded)


def test_a_profile_says_when_it_finds_a_better_optimum():
    table = line_table()
    result = fitted_line(table, max_evaluations=2)
    with pytest.warns(UserWarning, match="better optimum"):
        profile = result.profile("slope")
    assert "better optimum" in repr(profile) and profile.losses.min() < result.loss
    assert set(profile.better) == {"start", "slope"}


def test_the_bootstrap_of_a_line_has_the_errors_of_regression():
    table, count = line_table(), 4000
    bootstrap, truth = fitted_line(table).bootstrap(count, seed=0), regression(table)
    assert bootstrap.samples["slope"].shape == (count,) and not bootstrap.failed
    np.testing.assert_allclose(flat(bootstrap.stderr), truth.stderr, rtol=4 / math.sqrt(2 * count))
    assert bootstrap.interval("slope") == pytest.approx(truth.intervals[1], abs=0.25 * truth.stderr[1])


def test_the_bootstrap_is_seeded_and_leaves_the_global_generator_alone():
    result, state = sysid.fit(Counted(), counts(), seed=0), torch.get_rng_state()
    first, again, other = (result.bootstrap(5, seed=seed).draws for seed in (1, 1, 2))
    assert (first == again).all() and (first != other).any() and torch.equal(state, torch.get_rng_state())


def test_the_bootstrap_gives_no_error_bar_along_a_ridge():
    bootstrap = sysid.fit(Product(), sysid.Data(line_table()), method="local").bootstrap(20, seed=0)
    assert bootstrap.stderr["unused"] == math.inf and bootstrap.interval("factor") == (-math.inf, math.inf)


class Counted(sysid.ODE):
    states = ("y",)

    def __init__(self):
        super().__init__()
        self.rate = sysid.Parameter(bounds=(0.1, 100))

    def initial(self):
        return self.rate.reshape(1)

    def forward(self, t, x):
        return 0 * x

    def observe(self, t, x):
        return Poisson(x)


def counts():
    return sysid.Data({"y": [3, 5, 4, np.nan, 2, 6, 4, 3, 5, 4, 4]}, time=None)


def test_a_likelihoods_profile_bootstrap_and_bands_follow_its_own_law():
    result = sysid.fit(Counted(), counts(), seed=0)

    def excess(rate):
        return 2 * (10 * (rate - 4) - 40 * math.log(rate / 4)) - stats.chi2.ppf(0.95, 1)

    truth = optimize.brentq(excess, 1, 4), optimize.brentq(excess, 4, 9)
    assert result.profile("rate").interval == pytest.approx(truth, rel=1e-3)
    assert result.bootstrap(1000, seed=0).stderr["rate"] == pytest.approx(0.4**0.5, rel=4 / math.sqrt(2000))
    row = result.predict([3.0]).iloc[0]
    assert row["y_upper"] == pytest.approx(4 + 1.96 * 0.4**0.5, rel=1e-4)
    assert 0 <= row["y_prediction_lower"] <= 1 and 8 <= row["y_prediction_upper"] <= 9.2


def test_a_dae_has_profiles_and_a_bootstrap_that_agree_with_its_errors():
    reference = REAL["dow"]
    result = sysid.fit(reference.solved(), reference.data(), method="local")
    row = result.to_frame().loc["k2"]
    assert result.profile("k2").interval == pytest.approx(
        (row["lower"], row["upper"]), abs=0.3 * row["stderr"]
    )
    assert result.bootstrap(64, seed=0).stderr["k2"] == pytest.approx(row["stderr"], rel=4 / math.sqrt(128))


def test_bad_arguments_are_named():
    result = sysid.fit(Line(range(2)), sysid.Data(subjects_table(2)), method="local")
    for call, message in [
        (lambda: result.profile("slop"), r"not a free parameter.*start\[0\]"),
        (lambda: result.profile("start"), "several entries"),
        (lambda: result.profile("slope", level=95), "between 0 and 1"),
        (lambda: result.bootstrap(1), "at least 2"),
        (lambda: result.rmse(sysid.Data({"t": [1.0]})), "no measurement"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
