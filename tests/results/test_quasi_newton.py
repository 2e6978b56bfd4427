import pytest

import torchsysid as sysid
from tests.results.linear import Line, flat, line_table, regression


@pytest.mark.parametrize("start", [0.0, 1e7])
def test_lbfgs_reaches_the_regression_line_however_far_off_it_starts(monkeypatch, start):
    monkeypatch.setattr("torchsysid.estimation.quasi_newton.MOST_ENTRIES", {"compiled": 0})
    model = Line(slopes=(-1e8, 1e8))
    model.slope.detach().fill_(start)
    result = sysid.fit(model, sysid.Data(line_table()), method="local")
    assert result.converged
    assert flat(result.params) == pytest.approx(regression(line_table()).estimate, rel=1e-3)
