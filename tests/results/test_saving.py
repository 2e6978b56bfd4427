import json
import pickle

import numpy as np
import pandas as pd
import pytest
import torch

import torchsysid as sysid
from tests.problems import LynxHare
from tests.results.linear import Line, fitted_line, line_table


def test_a_loaded_result_is_the_saved_one(tmp_path):
    result, model = sysid.fit(LynxHare(), sysid.datasets.lynx_hare(), seed=0), LynxHare()
    result.save(tmp_path / "fit")
    loaded = sysid.load(tmp_path / "fit", model)
    assert [path.name for path in tmp_path.iterdir()] == ["fit"]
    assert all(torch.equal(value, result.params[name]) for name, value in model.state_dict().items())
    assert (str(loaded), loaded.history) == (str(result), result.history)
    assert loaded.profile("death").interval == result.profile("death").interval
    pd.testing.assert_frame_equal(loaded.predict(), result.predict())
    assert str(pickle.loads(pickle.dumps(result))) == str(result)


@pytest.mark.parametrize("labels", [["a", "b"], [2.5, 1], list(pd.date_range("2020", periods=2))])
@pytest.mark.parametrize("zone", [None, "Europe/Oslo"])
def test_dates_labels_and_fixed_parameters_come_back(tmp_path, labels, zone):
    frame = pd.DataFrame(line_table() | {"t": pd.date_range("2024-03-25", periods=12, tz=zone), "s": 0.5})
    data = sysid.Data(frame.assign(run=labels * 6), experiment="run", sd={"y": "s"})
    model = Line(data.experiments)
    model.slope.requires_grad_(False).fill_(0.4)
    result = sysid.fit(model, data, method="local")
    result.save(tmp_path / "fit")
    fresh = Line(data.experiments)
    pd.testing.assert_frame_equal(sysid.load(tmp_path / "fit", fresh).predict(), result.predict())
    assert fresh.slope == 0.4 and fresh.slope.requires_grad


def test_another_model_is_refused_and_left_alone(tmp_path):
    fitted_line().save(tmp_path / "fit")
    for model, message in [
        (LynxHare(), "is missing"),
        (Line([0, 1]), "shape"),
        (Line(slopes=(1, 2)), "bounds"),
    ]:
        before = [parameter.clone() for parameter in model.parameters()]
        with pytest.raises(ValueError, match=message):
            sysid.load(tmp_path / "fit", model)
        assert all(map(torch.equal, before, model.parameters()))


def test_a_file_with_a_pickle_a_cut_or_a_later_version_is_refused(tmp_path):
    path = tmp_path / "fit.npz"
    fitted_line().save(path)
    whole, members = path.read_bytes(), dict(np.load(path))
    np.savez(path, **members | {"float64": members["float64"].astype(object)})
    with pytest.raises(ValueError, match="not a result"):
        sysid.load(path, Line())
    path.write_bytes(whole[: len(whole) // 2])
    with pytest.raises(ValueError, match="damaged"):
        sysid.load(path, Line())
    header = json.dumps(json.loads(members["header"].tobytes()) | {"version": 2}).encode()
    np.savez(path, **members | {"header": np.frombuffer(header, np.uint8)})
    with pytest.raises(ValueError, match="version 2"):
        sysid.load(path, Line())


def test_a_save_that_fails_keeps_the_old_file(tmp_path, monkeypatch):
    def full_disk(file, **members):
        file.write(b"half")
        raise OSError("no space")

    result = fitted_line()
    result.save(tmp_path / "fit")
    monkeypatch.setattr(np, "savez", full_disk)
    with pytest.raises(OSError, match="no space"):
        fitted_line(line_table(seed=1)).save(tmp_path / "fit")
    assert sysid.load(tmp_path / "fit", Line()).loss == result.loss and len(list(tmp_path.iterdir())) == 1


def three_subjects():
    table = pd.DataFrame(line_table()).assign(experiment=list("abc") * 4)
    return sysid.Data(table.assign(y=table.y + [0, 2, 4] * 4))


def test_each_subject_gets_its_own_estimate_whatever_the_order_of_the_labels(tmp_path):
    data, fitted, model = three_subjects(), Line(list("abc")), Line(list("bca"))
    result = sysid.fit(fitted, data, method="local")
    result.save(tmp_path / "fit")
    loaded = sysid.load(tmp_path / "fit", model)
    assert torch.equal(model.start, result.params["start"][[1, 2, 0]])
    pd.testing.assert_frame_equal(sysid.simulate(model, data), sysid.simulate(fitted, data))
    pd.testing.assert_frame_equal(loaded.predict(), result.predict())
    with pytest.raises(ValueError, match="same per_experiment labels"):
        sysid.load(tmp_path / "fit", Line(list("abd")))


def test_a_checkpoint_is_refused_for_labels_in_another_order(tmp_path):
    sysid.fit(Line(list("abc")), three_subjects(), method="local", checkpoint=tmp_path / "fit")
    with pytest.raises(ValueError, match="per_experiment labels"):
        sysid.fit(Line(list("bca")), three_subjects(), method="local", checkpoint=tmp_path / "fit")


@pytest.mark.parametrize(("slopes", "bound"), [((0.01, 0.3), 0.3), ((0.7, 2), 0.7)])
def test_a_float32_estimate_on_a_bound_stays_inside_it(tmp_path, slopes, bound):
    model, data = Line(slopes=slopes).float(), sysid.Data(line_table())
    model.slope.detach().fill_(bound)
    assert not slopes[0] <= model.slope.item() <= slopes[1]
    result = sysid.fit(model, data, method="local")
    assert slopes[0] <= model.slope.item() <= slopes[1]
    assert model.slope.item() == pytest.approx(bound, rel=2e-7) and result.on_bound == ["slope"]
    result.save(tmp_path / "fit")
    loaded = sysid.load(tmp_path / "fit", Line(slopes=slopes).float())
    pd.testing.assert_frame_equal(loaded.predict(), result.predict())
