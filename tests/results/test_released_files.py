"""The files in ``released`` were written by version 0.1.0, and must never be written again."""

import shutil
from pathlib import Path

import pytest

import torchsysid as sysid
from tests.problems import LynxHare
from tests.results.linear import Line, flat
from tests.results.test_state_space_results import DATA, Shifted

RELEASED = Path(__file__).with_name("released")
FITS = {
    "lines": (lambda: Line(["a", "b"]), lambda: sysid.read_csv(RELEASED / "lines.csv")),
    "lynx_hare": (LynxHare, sysid.datasets.lynx_hare),
}


@pytest.mark.parametrize("name", FITS)
def test_a_released_result_opens_whole(name):
    model, data = (make() for make in FITS[name])
    result = sysid.load(RELEASED / f"{name}_result.npz", model)
    assert f"{result}\n" == (RELEASED / f"{name}_report.txt").read_text()
    assert sysid.Problem(model, data).loss().item() == pytest.approx(result.loss, rel=1e-6)
    lower, upper = result.profile(result.names[0]).interval
    assert lower < flat(result.params)[0] < upper
    assert len(result.predict()) == len(data)


@pytest.mark.parametrize("name", FITS)
def test_a_released_checkpoint_resumes_without_searching_again(name, tmp_path, monkeypatch):
    model, data = FITS[name]
    monkeypatch.delattr("torchsysid.estimation.attempt.Attempt.run")
    resumed = sysid.fit(
        model(), data(), checkpoint=shutil.copy(RELEASED / f"{name}_checkpoint.npz", tmp_path)
    )
    saved = sysid.load(RELEASED / f"{name}_result.npz", model())
    assert resumed.converged and resumed.final_losses == saved.final_losses
    assert flat(resumed.params) == pytest.approx(flat(saved.params), rel=1e-4)


def test_a_released_state_space_fit_opens_and_resumes(tmp_path):
    saved = sysid.load(RELEASED / "state_space_result.npz", Shifted())
    assert saved.predict()["y"].mean() == pytest.approx(saved.params["mean"].item(), abs=0.05)
    checkpoint = shutil.copy(RELEASED / "state_space_checkpoint.npz", tmp_path)
    resumed = sysid.fit(Shifted(), DATA, checkpoint=checkpoint, max_evaluations=60)
    assert flat(resumed.params) == pytest.approx(flat(saved.params), abs=flat(saved.stderr).min())
