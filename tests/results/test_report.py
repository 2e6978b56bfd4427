import io

import numpy as np
import pandas as pd
import pytest
import torch

import torchsysid as sysid
from tests.results.linear import Line, line_table

AWKWARD = r"<b>$\nosuchcommand{$ & _x"


class Awkward(Line):
    states = (AWKWARD,)


@pytest.fixture(scope="module")
def result():
    table = line_table()
    frame = pd.DataFrame(
        {AWKWARD + "t": pd.date_range("2024-01-01", periods=12, tz="CET"), AWKWARD: table["y"]}
    )
    frame["experiment"] = [AWKWARD, "$2$"] * 6
    frame["s"] = np.linspace(0.2, 0.4, 12)
    return sysid.fit(Awkward(), sysid.Data(frame, time=AWKWARD + "t", sd={AWKWARD: "s"}), seed=0)


def test_names_stay_text_in_a_notebook(result):
    page = result._repr_html_()
    assert "<b>" not in page and "&lt;b&gt;" in page and "<td>slope</td>" in page


@pytest.mark.parametrize(
    "draw",
    [
        lambda result: result.plot(),
        lambda result: result.plot_residuals(),
        lambda result: result.plot_convergence(),
        lambda result: result.plot_starts(),
        lambda result: result.profiles().plot(),
        lambda result: result.bootstrap(50, seed=0).plot(),
    ],
)
def test_every_figure_can_be_drawn_whatever_the_names(result, draw):
    figure, file = draw(result), io.BytesIO()
    figure.savefig(file, format="png", dpi=30)
    assert file.getvalue().startswith(b"\x89PNG") and all(axes.has_data() for axes in figure.axes)


def test_the_plot_shows_each_experiments_data_and_fit(result):
    figure = result.plot()
    assert [axes.get_title() for axes in figure.axes] == [f"experiment {AWKWARD}", "experiment $2$"]
    points, curve = figure.axes[0].lines
    np.testing.assert_allclose(points.get_ydata(), line_table()["y"][::2])
    assert curve.get_ydata()[-1] == pytest.approx(float(result.params["start"] + 10 * result.params["slope"]))


def test_autocorrelation_stays_within_experiments():
    from torchsysid.estimation.report.residual_plot import autocorrelation

    values = np.array([1.0, -1, 1, -1, -1, 1, -1, 1])
    assert autocorrelation(values, np.arange(2).repeat(4)) == pytest.approx([-6 / 8, 4 / 8])


def test_the_table_has_a_row_for_each_entry(result):
    frame = result.to_frame()
    assert list(frame.index) == ["start", "slope"] and frame.loc["slope", "stderr"] == result.stderr["slope"]
    assert f"{result.agreed} of {len(result.final_losses)} reached" in str(result)
    assert isinstance(result.params["slope"], torch.Tensor)


def test_the_band_of_a_long_record_has_fewer_corners_and_hides_nothing():
    from torchsysid.estimation.report.fit_plot import MOST_CORNERS, _envelope

    x = np.geomspace(1, 1e6, 100_000)
    middle = np.random.default_rng(0).standard_normal(len(x))
    corners, lower, upper = _envelope(x, middle - 1, middle + 1)
    assert len(corners) <= MOST_CORNERS + 2
    assert (np.interp(x, corners, lower) <= middle - 1).all() and (
        np.interp(x, corners, upper) >= middle + 1
    ).all()
