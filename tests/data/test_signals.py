import numpy as np
import pytest
from numpy.polynomial.polynomial import polyval
from numpy.testing import assert_allclose, assert_array_equal
from scipy.interpolate import make_interp_spline

from torchsysid import Data
from torchsysid.data.signals import segments

NAN = float("nan")


def evaluate(cut, experiment, index, t):
    table = cut.table[cut.offsets[experiment] : cut.offsets[experiment + 1]]
    rows = table[np.searchsorted(table[:, 0], t, side="right") - 1]
    first = 1 + sum(degree + 1 for degree in cut.degrees[:index])
    return polyval(t - rows[:, 0], rows[:, first : first + cut.degrees[index] + 1].T, tensor=False)


def truth(times, values, degree, t):
    known = ~np.isnan(values)
    times, first = np.unique(times[known], return_index=True)
    values, t = values[known][first], t.clip(times[0], times[-1])
    if degree == 0 or len(times) == 1:
        return values[np.searchsorted(times, t, side="right") - 1]
    return make_interp_spline(times, values, k=min(degree, len(times) - 1))(t)


@pytest.mark.parametrize("seed", range(30))
def test_segments_are_the_interpolants_of_untidy_rows(seed):
    rng = np.random.default_rng(seed)
    label = np.concatenate([np.arange(4), rng.integers(0, 4, rng.integers(0, 50))])
    step = rng.integers(0, 12, len(label))  # unsorted, with replicates
    times, kinds = step / 2, {"a": "cubic", "b": "hold", "c": "linear"}
    table = {name: rng.integers(0, 3, (4, 12)).astype(float)[label, step] for name in kinds}
    for values in table.values():
        values[4:][rng.random(len(label) - 4) < 0.3] = NAN
    starts = rng.choice([-1, 0, 1.25, 2, 7], 4)
    cut = segments(Data(table | {"t": times, "experiment": label}), tuple(kinds), kinds, (), starts)
    assert cut.degrees == (3, 0, 1)
    assert_array_equal(cut.table[cut.offsets[:-1], 0], starts)
    for e, start in enumerate(starts):
        t, rows = np.arange(start, 8, 0.125), label == e
        for i, name in enumerate(kinds):
            expected = truth(times[rows], table[name][rows], cut.degrees[i], t)
            assert_allclose(evaluate(cut, e, i, t), expected, atol=1e-10)


def test_without_inputs_each_experiment_is_one_segment():
    cut = segments(Data({"t": [1, 2, 3], "experiment": [1, 1, 2]}), (), "hold", (), [0.5, 3])
    assert_array_equal(cut.table, [[0.5], [3]])
    assert_array_equal(cut.offsets, [0, 1, 2])


@pytest.mark.parametrize(
    ("kind", "u", "table"),
    [
        ("hold", [1, 1, 2, 2, 3], [[0, 1], [2, 2], [4, 3]]),
        ("linear", [0, 2, 4, 4, 4], [[0, 0, 2], [2, 4, 0]]),
        ("cubic", [7, 7, 7, 7, 7], [[0, 7, 0, 0, 0]]),
    ],
)
def test_segments_in_which_nothing_changes_are_merged(kind, u, table):
    assert_array_equal(segments(Data({"t": range(5), "u": u}), ("u",), kind, (), [0]).table, table)


def test_doses_cut_the_inputs_and_add_up_at_one_time():
    data = Data({"t": [0, 1, 1, 2, 3], "u": [0, NAN, NAN, NAN, 6], "dose": [5, 1, 2, NAN, 0]})
    cut = segments(data, ("u",), "linear", ("dose",), [0])
    assert_array_equal(cut.table, [[0, 0, 2, 5], [1, 2, 2, 3], [3, 6, 0, 0]])


def test_one_subject_with_only_dose_rows_is_no_covariate():
    data = Data({"experiment": [1, 1, 2, 2], "t": [0, 1, 0, 1], "dose": [5, 5, 5, 0]})
    assert_array_equal(segments(data, (), "hold", ("dose",), [0, 0]).table, [[0, 5], [1, 5], [0, 5]])


@pytest.mark.parametrize(
    ("table", "interpolate", "message"),
    [
        ({"t": [0, 1, 1], "u": [0, 1, 2]}, "hold", "row 2: .* two different values, 1.0 and 2.0, at time 1"),
        ({"t": [0, 0], "experiment": ["a", "b"], "u": [1, NAN]}, "hold", "every row of experiment 'b'"),
        ({"t": [0], "u": [1]}, "spline", "'hold', 'linear' or 'cubic'.*not 'spline'"),
        ({"t": [0], "u": [1]}, {"v": "linear"}, "names 'v'"),
    ],
)
def test_a_bad_input_names_its_fault(table, interpolate, message):
    data = Data(table)
    with pytest.raises(ValueError, match=message):
        segments(data, ("u",), interpolate, (), np.zeros(len(data.experiments)))


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"t": [0, 1], "dose": [4, 4]}, "covariate"),
        ({"t": [0, 1, 0, 1], "experiment": [1, 1, 2, 2], "dose": [4, 4, 5, 5]}, "covariate"),
        ({"t": [-1, 1], "dose": [4, 0]}, "row 0: this impulse comes before the model's t0"),
    ],
)
def test_a_bad_impulse_names_its_fault(table, message):
    data = Data(table)
    with pytest.raises(ValueError, match=message):
        segments(data, (), "hold", ("dose",), np.zeros(len(data.experiments)))
