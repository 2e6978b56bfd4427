import numpy as np
import pytest

import torchsysid as sysid
from tests.results.linear import fitted_line, line_table, regression
from tests.results.test_prediction import Driven


class Decay(sysid.ODE):
    states = ("y",)
    impulses = {"dose": "y"}

    def __init__(self):
        super().__init__()
        self.start = sysid.Parameter(bounds=(0.1, 10))
        self.rate = sysid.Parameter(bounds=(0.01, 10))

    def initial(self):
        return self.start.reshape(1)

    def forward(self, t, x):
        return -self.rate * x


@pytest.fixture(scope="module")
def decay():
    t = np.linspace(0, 10, 21)
    y = 2 * np.exp(-0.5 * t) + np.random.default_rng(0).normal(0, 0.01, 21)
    return sysid.fit(Decay(), sysid.Data({"t": t, "y": y, "dose": np.nan}), seed=0)


def test_a_decay_is_best_sampled_at_its_start_and_after_one_time_constant(decay):
    design = sysid.design_experiment(decay, samples=2, seed=0)  # Box and Lucas 1959
    assert design.times == pytest.approx([0, 1 / float(decay.params["rate"])], abs=0.03)


def test_a_line_is_best_sampled_at_its_ends():
    truth = regression(line_table())
    design = sysid.design_experiment(fitted_line(), samples=12, seed=0)
    assert design.times == pytest.approx([1] * 6 + [12] * 6, abs=0.05)
    np.testing.assert_allclose(design.stderr["template"], truth.stderr, rtol=1e-4)
    assert design.efficiency == pytest.approx(5.5 / np.arange(12).std(), rel=0.01)
    assert design.data.column("y") == pytest.approx(truth.estimate[0] + truth.estimate[1] * design.times)


def test_designed_inputs_tell_apart_what_the_first_experiment_could_not():
    t = np.arange(9.0)
    y = 3 * t + np.random.default_rng(0).normal(0, 0.1, 9)
    result = sysid.fit(Driven(), sysid.Data({"t": t, "u": 1, "v": 1, "y": y}), seed=0)
    design = sysid.design_experiment(result, inputs={"u": (-1, 1)}, pieces=4, criterion="A", seed=0)
    assert np.isinf(design.stderr["template"]).all() and (np.abs(design.data.column("u")) <= 1).all()
    area = np.append(0, design.data.column("u")[:-1].cumsum())
    columns = np.column_stack([area, t])
    expected = np.sqrt(result.information.unit * np.linalg.inv(columns.T @ columns).diagonal())
    np.testing.assert_allclose(design.stderr["design"], expected, rtol=1e-3)


def test_the_largest_dose_says_most_about_the_rate(decay):
    template = sysid.Data({"t": np.arange(8.0), "dose": [0, 0, 1, 0, 0, 0, 0, 0]})
    design = sysid.design_experiment(decay, template, inputs={"dose": (0, 5)}, parameters=["rate"], seed=0)
    assert design.data.column("dose") == pytest.approx([0, 0, 5, 0, 0, 0, 0, 0], abs=0.01)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "say what to choose"),
        ({"inputs": {"u": (0, 1)}}, "not one of the model's inputs"),
        ({"inputs": {"dose": (0, None)}}, "finite"),
        ({"inputs": {"dose": (0, 1)}}, "no dose"),
        ({"samples": 3, "criterion": "E"}, "'D' or 'A'"),
    ],
)
def test_a_bad_request_is_named(decay, options, message):
    with pytest.raises(ValueError, match=message):
        sysid.design_experiment(decay, **options)
