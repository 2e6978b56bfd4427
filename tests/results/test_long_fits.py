import io
import itertools
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch

import torchsysid as sysid
from tests.problems import LynxHare
from tests.results.linear import Line, line_table
from torchsysid.estimation import progress
from torchsysid.estimation.attempt import Attempt
from torchsysid.estimation.storage import checkpoint
from torchsysid.ode.compiled import CompiledEngine

DATA = sysid.datasets.lynx_hare()


def outcome(result):
    params = {name: value.tolist() for name, value in result.params.items()}
    return params, result.loss, result.evaluations, result.history, result.final_losses, result.message


@pytest.fixture
def solves(monkeypatch):
    """A list that grows by one at each call of the compiled engine."""
    calls, run = [], CompiledEngine._run
    monkeypatch.setattr(CompiledEngine, "_run", lambda *args: calls.append(1) or run(*args))
    return calls


KILLED = """
import os, signal, sys
import torchsysid as sysid
from tests.problems import LynxHare
from torchsysid.estimation.storage import checkpoint

checkpoint.INTERVAL, checkpoint.SHARE = 0, 1  # this fit is too short for the usual interval

def kill(progress):
    if progress.evaluations > int(sys.argv[2]):
        os.kill(os.getpid(), signal.SIGKILL)

sysid.fit(LynxHare(), sysid.datasets.lynx_hare(), seed=3, checkpoint=sys.argv[1], callback=kill)
"""


@pytest.mark.skipif(not hasattr(signal, "SIGKILL"), reason="needs SIGKILL")
def test_a_killed_fit_resumes_to_the_unbroken_answer(tmp_path, solves):
    unbroken, path = sysid.fit(LynxHare(), DATA, seed=3), tmp_path / "checkpoint"
    all_solves, middle = len(solves), unbroken.history[-1][0] - 1
    command = [sys.executable, "-c", KILLED, str(path), str(middle)]
    assert subprocess.run(command, cwd=Path(__file__).parents[2]).returncode == -signal.SIGKILL
    solves.clear()
    assert outcome(sysid.fit(LynxHare(), DATA, checkpoint=path)) == outcome(unbroken)
    assert len(solves) < 0.8 * all_solves


def interrupt_at(number):
    calls = itertools.count(1)

    def callback(progress):
        if next(calls) == number:
            raise KeyboardInterrupt

    return callback


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("auto", {}),
        ("auto", {"batch_size": 8}),
        ("local", {}),
        ("random_search", {"max_evaluations": 3000, "batch_size": 8}),
        ("spsa", {"max_evaluations": 200}),
        ("gpo", {"max_evaluations": 50}),
    ],
)
def test_every_method_resumes_after_ctrl_c_with_the_same_model(tmp_path, solves, method, options):
    options, model = {"method": method, "seed": 0, **options}, LynxHare()
    unbroken = sysid.fit(LynxHare(), DATA, **options)
    options["checkpoint"] = tmp_path / "checkpoint"
    stopped = sysid.fit(model, DATA, callback=interrupt_at(1 if method == "gpo" else 2), **options)
    assert not stopped.converged and "interrupted" in stopped.message
    assert torch.equal(model.x0, stopped.params["x0"]) and stopped.loss == pytest.approx(
        stopped.history[-1][1], rel=0.01
    )
    assert outcome(sysid.fit(model, DATA, **options)) == outcome(unbroken)
    solves.clear()
    assert outcome(sysid.fit(model, DATA, **options)) == outcome(unbroken)
    assert len(solves) <= 3  # only to recognise the model, and for the final loss


def test_a_checkpoint_goes_on_under_a_larger_budget(tmp_path):
    sysid.fit(LynxHare(), DATA, seed=0, max_evaluations=300, checkpoint=tmp_path / "c")
    assert outcome(sysid.fit(LynxHare(), DATA, checkpoint=tmp_path / "c")) == outcome(
        sysid.fit(LynxHare(), DATA, seed=0)
    )


def test_a_checkpoint_of_another_fit_is_refused_and_kept(tmp_path):
    path, data, other = tmp_path / "checkpoint", sysid.Data(line_table()), Line()
    other.unit = 1.001
    sysid.fit(Line(), data, seed=0, checkpoint=path)
    before = path.read_bytes()
    for model, rows, options, message in [
        (other, data, {}, "equations"),
        (Line(slopes=(0, 1)), data, {}, "bounds"),
        (Line(), sysid.Data(line_table(seed=1)), {}, "data"),
        (Line(), data, {"method": "local"}, "options"),
        (Line(), data, {"seed": 1}, "seed"),
    ]:
        with pytest.raises(ValueError, match=f"another fit.*{message}"):
            sysid.fit(model, rows, checkpoint=path, **options)
    assert path.read_bytes() == before
    path.write_text("t,y\n")
    with pytest.raises(ValueError, match="not a checkpoint"):
        sysid.fit(Line(), data, checkpoint=path)
    with pytest.raises(FileNotFoundError, match="no folder"):
        sysid.fit(Line(), data, checkpoint=tmp_path / "absent" / "checkpoint")


def test_a_callback_sees_each_improvement_and_may_stop_the_fit():
    seen = []
    result = sysid.fit(LynxHare(), DATA, seed=0, callback=lambda p: seen.append(p) or p.loss < 1000)
    assert [(p.evaluations, p.loss) for p in seen] == result.history
    assert not result.converged and "callback" in result.message
    assert torch.equal(seen[-1].params["x0"], result.params["x0"])


def test_a_callback_that_happens_to_return_something_does_not_stop_the_fit():
    log = io.StringIO()
    assert sysid.fit(LynxHare(), DATA, seed=0, callback=lambda p: log.write(f"{p.loss}")).converged


def test_a_journal_that_is_full_still_resumes_to_the_same_answer(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint, "MOST_BYTES", 1000)
    options = {"method": "local", "checkpoint": tmp_path / "c"}
    sysid.fit(LynxHare(), DATA, callback=interrupt_at(6), **options)
    assert outcome(sysid.fit(LynxHare(), DATA, **options)) == outcome(
        sysid.fit(LynxHare(), DATA, method="local")
    )
    assert np.load(tmp_path / "c")["float64"].nbytes < 1200


def test_the_time_limit_ends_a_fit_with_its_best_point(monkeypatch):
    late, clock = [], time.monotonic
    monkeypatch.setattr(time, "monotonic", lambda: clock() + 1e6 * len(late))
    result = sysid.fit(LynxHare(), DATA, seed=0, max_seconds=1000, callback=late.append)
    assert not result.converged and "time limit" in result.message
    assert torch.equal(late[0].params["x0"], result.params["x0"])


def test_ctrl_c_keeps_what_was_found_on_a_sample_of_a_long_record(monkeypatch):
    table, calls, expand = line_table(rows=5000), itertools.count(), CompiledEngine.expansion

    def interrupted(engine, work, box):
        if next(calls) == 2:
            raise KeyboardInterrupt
        return expand(engine, work, box)

    monkeypatch.setattr(Attempt, "_grown", lambda self, sample, entries: entries[:0])
    monkeypatch.setattr(CompiledEngine, "expansion", interrupted)
    result = sysid.fit(Line(), sysid.Data(table), seed=0)
    assert not result.converged and result.params["slope"] == pytest.approx(0.5, rel=0.01)


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize(
    ("stream", "wanted", "shown"),
    [(io.StringIO, None, False), (Terminal, None, True), (Terminal, False, False), (io.StringIO, True, True)],
)
def test_the_bar_shows_on_a_terminal_or_on_request(monkeypatch, stream, wanted, shown):
    monkeypatch.setattr(progress, "DELAY", 0)
    monkeypatch.setattr(sys, "stderr", stream())
    sysid.fit(Line(), sysid.Data(line_table()), seed=0, progress=wanted).bootstrap(5, progress=wanted)
    text = sys.stderr.getvalue()
    assert ("evaluations" in text and "bootstrap" in text) if shown else not text


@pytest.mark.parametrize(
    "option",
    [{"max_seconds": 0}, {"callback": 3}, {"progress": "yes"}, {"executor": 4}, {"max_evaluations": 0.5}],
)
def test_a_bad_option_is_named(option):
    with pytest.raises((TypeError, ValueError), match=next(iter(option))):
        sysid.fit(LynxHare(), DATA, **option)
