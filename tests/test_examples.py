"""Every example runs with no arguments, outside the checkout."""

import runpy
import sys
from pathlib import Path

import pytest

from tests.scripts import script_in

EXAMPLES = sorted(Path(__file__).resolve().parents[1].glob("examples/*.py"))


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_an_example_runs_and_prints_its_result(example, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [str(example)])
    with script_in(tmp_path):
        runpy.run_path(str(example), run_name="__main__")
    printed = capsys.readouterr().out
    assert printed.strip()
    if example.stem == "lynx_hare":
        assert "SSE: 590.57" in printed
        assert (tmp_path / "lynx_hare.png").stat().st_size > 0
