import copy
import datetime
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_array_equal

import torchsysid as sysid

NAN = float("nan")


@pytest.fixture
def runs():
    return sysid.Data({"Experiment": list("babab"), "t": [2, 1, 0, 0, 2], "y": [1, 2, NAN, 4, 5]})


def test_rows_are_sorted_by_experiment_and_time_but_keep_their_order(runs):
    assert runs.experiments == ["b", "a"]
    assert_array_equal(runs.order, [2, 0, 4, 3, 1])
    assert_array_equal(runs.offsets, [0, 3, 5])
    assert_array_equal(runs.column("y"), [1, 2, NAN, 4, 5])
    assert runs.index_frame().to_dict("list") == {"Experiment": list("babab"), "t": [2, 1, 0, 0, 2]}


def test_a_label_selects_one_experiment(runs):
    assert (len(runs["a"]), runs["a"].experiments) == (2, ["a"])
    assert_array_equal(runs["a"].times, [1, 0])
    assert_array_equal(runs["a"].column("y"), [2, 4])
    with pytest.raises(KeyError, match=r"no experiment 'y'.*\['b', 'a'\].*data.column\('y'\)"):
        runs["y"]


def test_labels_are_plain_python_values():
    (label,) = sysid.Data({"run": torch.tensor([7, 7]), "t": [0, 1]}, experiment="run").experiments
    assert type(label) is int


def test_no_change_to_the_input_or_to_a_result_reaches_the_data():
    y, t = torch.ones(2, dtype=torch.float64, requires_grad=True), np.arange(2.0)
    frame = pd.DataFrame({"t": t, "y": 1.0})
    for data in sysid.Data({"t": t, "y": y}), sysid.Data(frame):
        y.data[0], t[0], frame.loc[0, "y"] = 9, 9, 9
        data.column("y")[1] = 9
        table = data.to_frame()
        table.loc[1, "y"] = 9
        assert data.to_frame().to_dict("list") == {"t": [0, 1], "y": [1, 1]}
        assert not data.times.flags.writeable


def test_data_survives_copy_and_pickle(runs):
    for other in copy.deepcopy(runs), pickle.loads(pickle.dumps(runs)):
        pd.testing.assert_frame_equal(other["b"].to_frame(), runs["b"].to_frame())


@pytest.mark.parametrize(
    "column",
    [
        [1, None, 3],
        ["1", "", " 3 "],
        pd.array([1, pd.NA, 3], dtype="Int64"),
        np.ma.array([1, 2, 3], mask=[0, 1, 0]),
        torch.tensor([[1], [NAN], [3]], dtype=torch.bfloat16),
        pd.Categorical([1, None, 3]),
    ],
)
def test_every_kind_of_array_marks_what_is_missing(column):
    assert_array_equal(sysid.Data({"t": range(3), "y": column}).column("y"), [1, NAN, 3])


def test_a_number_fills_a_column_and_a_named_index_is_one():
    assert_array_equal(sysid.Data({"t": [0, 1], "dose": 4}).column("dose"), [4, 4])
    assert_array_equal(sysid.Data(pd.DataFrame({"t": [3, 5], "y": 1}).set_index("t")).times, [3, 5])


def test_without_a_time_each_experiment_numbers_its_rows():
    data = sysid.Data({"experiment": [1, 2, 1, 2, 1], "y": range(5)}, time=None)
    assert data.time_name is None
    assert_array_equal(data.times, [0, 0, 1, 1, 2])


def test_epoch_seconds_stay_apart():
    assert_array_equal(np.diff(sysid.Data({"t": [1_700_000_000, 1_700_000_001]}).times), [1])


@pytest.mark.parametrize(
    "dates",
    [
        pd.to_datetime(["2024-03-01", "2024-02-28"]),
        pd.to_datetime(["2024-03-01", "2024-02-28"]).tz_localize("Europe/Oslo"),
        pd.PeriodIndex(["2024-03-01", "2024-02-28"], freq="D"),
        [datetime.date(2024, 3, 1), datetime.date(2024, 2, 28)],
        np.array(["2024-03-01", "2024-02-28"], dtype="datetime64[D]"),
        ["2024-03-01", "2024-02-28"],
        [20240301, 20240228],
    ],
)
def test_dates_count_in_days_from_the_earliest(dates):
    data = sysid.Data({"experiment": ["late", "early"], "t": dates})
    assert_array_equal(data.times, [2, 0])
    assert data["late"].times[0] == 2
    assert data["late"].origin == data.origin == data.index_frame()["t"][1]
    assert data.origin.date() == datetime.date(2024, 2, 28)


def test_an_exact_name_wins_and_a_loose_one_serves():
    data = sysid.Data({"t": [0], "T": [300], " Flow rate": [2]})
    assert [data.column(name)[0] for name in ("t", "T", "flow_rate")] == [0, 300, 2]


def test_a_temperature_is_never_taken_for_the_time_nor_the_reverse():
    assert not sysid.Data({"t": [0], "y": [1]}).has("T")
    assert sysid.Data({"T": [0], "y": [1]}).time_name == "T"
    with pytest.raises(ValueError, match="'time' or 'T' may be the time"):
        sysid.Data({"time": [0], "T": [300]})
    with pytest.raises(ValueError, match="'T' was taken as the time"):
        sysid.Data({"s": [0], "T": [300]}).column("T")


def test_two_outputs_cannot_share_a_column():
    with pytest.raises(ValueError, match="'a' and 'A' need a column each"):
        sysid.Data({"t": [0], "a": [1]}).deviations(["a", "A"])


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"t": [0], "x": [1]}, r"no column 'y1'. Its columns are \['t', 'x'\]"),
        ({"t": [0], "Y1": [1], "y 1": [2]}, "'y1' is ambiguous"),
        ({"t": [0, 1], "y1": [1, "low"]}, "column 'y1', row 1: .* found 'low'"),
        ({"t": [0, 1], "y1": [1, "1,234"]}, "row 1: .* found '1,234'"),
        ({"t": [0, 1], "y1": [np.inf, 1]}, "row 0: .* found inf"),
        ({"t": [0], "y1": [1j]}, "found 1j"),
        ({"t": [0, NAN], "y1": [1, 2]}, "row 1: the time is missing"),
        ({"t": [0, 1], "experiment": ["a", None]}, "row 1: the experiment's label is missing"),
        ({"year": [0], "y1": [1]}, r"no column 't'.*\['year', 'y1'\].*time="),
        ({"t": [0, 1], "y1": [1]}, "one length"),
        ({"t": [0], "y1": np.ones((1, 2))}, r"shape \[1, 2\]"),
        ({"t": []}, "no rows"),
    ],
)
def test_a_bad_table_names_its_fault(table, message):
    with pytest.raises(ValueError, match=message):
        sysid.Data(table).column("y1")


def test_a_path_is_pointed_to_read_csv():
    with pytest.raises(TypeError, match="read_csv"):
        sysid.Data("table.csv")


def test_deviations_come_from_numbers_and_columns():
    table = {"t": [0, 1], "a": [1, NAN], "b": [1, 2], "c": [1, 2], "a_sd": [0.5, NAN]}
    data = sysid.Data(table, sd={"a": "a_sd", "b": 3})
    assert_array_equal(data.deviations(["c", "b", "a"]), [[1, 3, 0.5], [1, 3, 1]])


@pytest.mark.parametrize(
    ("sd", "message"),
    [
        ({"z": 1}, "sd names 'z'"),
        ({"y": 0}, "positive number"),
        ({"y": NAN}, "positive number"),
        ({"y": "error"}, "no column 'error'"),
        ({"y": "gap"}, "row 1: the standard deviation of 'y' is missing"),
        ({"y": "negative"}, "row 0: the standard deviation of 'y' is -1"),
    ],
)
def test_a_bad_sd_names_its_fault(sd, message):
    with pytest.raises(ValueError, match=message):
        sysid.Data({"t": [0, 1], "y": [1, 2], "gap": [1, NAN], "negative": [-1, 1]}, sd=sd).deviations(["y"])


def test_lynx_and_hare_are_bundled():
    data = sysid.datasets.lynx_hare()
    assert_array_equal(data.times, range(1900, 1921))
    assert (data.column("hare")[0], data.column("lynx")[-1]) == (30, 8.1)
