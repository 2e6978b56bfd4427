"""The particle filter on CUDA: in the simulator and to PTX anywhere, and for real where there is a GPU."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from test_ode_on_cuda import needs_numba_cuda, on_hardware

import torchsysid as sysid
from tests.filtering.linear_gaussian import (
    Adapted,
    Auxiliary,
    Bootstrap,
    Guided,
    Scalar,
    Simulator,
    assert_unbiased,
    repeated,
    scalar_data,
    scalar_truth,
    vector_table,
    vector_truth,
)
from tests.filtering.particle_checks import CASES, DRAWS, Epidemic, check_bookkeeping, check_draws
from torchsysid.compiler import cuda as target
from torchsysid.compiler.errors import NotCompiledWarning
from torchsysid.filtering.compiled import cuda as filters

engines = pytest.mark.parametrize("engine", ["compiled", "torch"])


@needs_numba_cuda
def test_the_simulated_filter_agrees_with_kalman_and_the_textbook():
    script = Path(__file__).with_name("filter_in_simulator.py")
    variables = os.environ | {"NUMBA_ENABLE_CUDASIM": "1", "PYTHONPATH": str(script.parents[2])}
    run = subprocess.run([sys.executable, "-Wignore", script], env=variables, capture_output=True, text=True)
    assert "the simulator agrees" in run.stdout, run.stderr


@needs_numba_cuda
def test_the_filter_compiles_to_ptx(without_a_driver):
    program = sysid.Problem(Epidemic(substeps=1), CASES).filter._traced().program
    ptx = target.compile_ptx(filters.kernel_of(program), filters.KINDS, (8, 0))
    assert "bar.sync" in ptx or "barrier.sync" in ptx
    assert "fma.rn.f64" in ptx


@on_hardware
@engines
@pytest.mark.parametrize("kind", [Bootstrap, Guided, Auxiliary, Adapted, Simulator])
def test_filters_are_unbiased(kind, engine):
    table = vector_table(rows=10)
    for threshold, particles in ((0, 61), (0.5, 700), (1, 20)):
        options = {"particles": particles, "resample_below": threshold, "engine": engine}
        result = repeated(kind().cuda(), sysid.Data(table), 20_000, **options)
        assert result.mean.is_cuda
        assert_unbiased(result.log_likelihood, vector_truth(table)["terms"].sum())


@on_hardware
@pytest.mark.parametrize("particles", [203, 5000])
@pytest.mark.parametrize("kind", [Bootstrap, Adapted])
def test_weights_and_parents_are_those_of_the_textbook(kind, particles):
    check_bookkeeping(kind, particles, "cuda")


@on_hardware
@pytest.mark.parametrize("name", [name for name in DRAWS if name.startswith(("Poi", "Bin", "Gam", "Nor"))])
def test_draws_follow_their_law(name):
    check_draws(name, 300_000, "cuda")


@on_hardware
@engines
def test_an_epidemic_agrees_with_the_cpu(engine):
    a = repeated(Epidemic().cuda(), CASES, 200, engine=engine).log_likelihood.cpu()
    b = repeated(Epidemic(), CASES, 200).log_likelihood
    assert abs(a.mean() - b.mean()) < 5 * ((a.var() + b.var()) / 200).sqrt()


@on_hardware
@engines
def test_the_smoother_runs_on_the_device(engine):
    data, state = scalar_data(), torch.cuda.get_rng_state()
    smoothed = sysid.particle_filter(Scalar().cuda(), data, particles=20_000, seed=0, engine=engine).smooth()
    assert smoothed.lower.is_cuda
    assert smoothed.mean.cpu().numpy() == pytest.approx(
        scalar_truth(data.column("y"))["smoothed"][:, 0], abs=0.06
    )
    assert torch.equal(state, torch.cuda.get_rng_state())


@on_hardware
def test_a_failure_stays_alone_however_the_filters_are_launched(monkeypatch):
    y = scalar_data().column("y")
    data = sysid.Data({"y": y, "experiment": [0] * 10 + [1] * 15}, time=None)
    theta = torch.tensor([[0.8, 0.6], [0.8, -1], [0.8, 0.6]])
    with torch.cuda.stream(torch.cuda.Stream()):
        losses = sysid.Problem(Scalar().cuda(), data, seed=0).losses(theta)
        monkeypatch.setattr(filters, "AT_ONCE", 1)
        assert torch.equal(losses, sysid.Problem(Scalar().cuda(), data, seed=0).losses(theta))
    exact = -scalar_truth(y[:10])["terms"].sum() - scalar_truth(y[10:])["terms"].sum()
    assert losses.tolist() == pytest.approx([exact, torch.inf, exact], abs=1)


@on_hardware
def test_without_the_extra_the_filter_runs_on_the_torch_engine(monkeypatch):
    monkeypatch.setattr(target, "_installed", lambda: False)
    with pytest.warns(NotCompiledWarning, match="numba-cuda"):
        assert sysid.particle_filter(Scalar().cuda(), scalar_data()).engine == "torch"
