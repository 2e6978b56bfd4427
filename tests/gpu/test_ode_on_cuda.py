"""The steppers on CUDA: in the simulator and to PTX anywhere, and for real where there is a GPU."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from ode_cases import CASES, DATA, candidates, problem_of

import torchsysid as sysid
from torchsysid.compiler import cuda as target
from torchsysid.compiler.errors import NotCompiledWarning, Unsupported
from torchsysid.ode import launch
from torchsysid.ode.cuda import KINDS, kernel_of

needs_numba_cuda = pytest.mark.skipif(not target._installed(), reason="needs the cuda extra")


def on_hardware(test):
    return pytest.mark.gpu(pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")(test))


@needs_numba_cuda
def test_simulator_agrees_with_the_cpu():
    here = Path(__file__).parent
    variables = os.environ | {"NUMBA_ENABLE_CUDASIM": "1", "PYTHONPATH": str(here.parents[1])}
    run = subprocess.run(
        [sys.executable, here / "ode_cases.py"], env=variables, capture_output=True, text=True
    )
    assert "the simulator agrees" in run.stdout, run.stderr


@needs_numba_cuda
@pytest.mark.parametrize("name", CASES)
def test_kernels_compile_to_ptx(name, without_a_driver):
    program = problem_of(name).objective().engine.programs.get("loss", name == "implicit")
    ptx = target.compile_ptx(kernel_of(program), KINDS, (8, 0))
    assert ".entry" in ptx
    assert "fma.rn.f64" in ptx
    code = target.assemble(ptx, (8, 0))
    assert code.startswith(b"\x7fELF")
    assert b"\0kernel\0" in code


def test_missing_extra_is_named(monkeypatch):
    monkeypatch.setattr(target, "_installed", lambda: False)
    with pytest.raises(Unsupported, match=r"torchsysid\[cuda\]"):
        target.require_cuda(torch.device("cuda"))


@on_hardware
@pytest.mark.parametrize("name", CASES)
def test_cuda_agrees_with_the_cpu(name, monkeypatch):
    monkeypatch.setattr(launch, "FEWEST_ON_CUDA", 0)
    here, there, theta = problem_of(name), problem_of(name, "cuda"), candidates(300)
    theta[7] = torch.nan
    with torch.cuda.stream(torch.cuda.Stream()):
        losses = there.losses(theta.cuda())
        assert there.engine == "compiled"
        assert losses.is_cuda
        torch.testing.assert_close(losses.cpu(), here.losses(theta), rtol=1e-6, atol=0)
    for problem in (here, there):
        problem.loss().backward()
    torch.testing.assert_close(there.model.k.grad.cpu(), here.model.k.grad, rtol=1e-6, atol=0)


@on_hardware
@pytest.mark.parametrize("name", CASES)
def test_without_the_extra_cuda_runs_on_the_torch_engine(name, monkeypatch):
    monkeypatch.setattr(target, "_installed", lambda: False)
    with pytest.warns(NotCompiledWarning, match="numba-cuda") as warned:
        there = problem_of(name, "cuda", rtol=1e-7)
        losses = there.losses(candidates(5))
        there.loss().backward()
    assert (len(warned), there.engine, losses.is_cuda) == (1, "torch", True)
    here = problem_of(name)
    here.loss().backward()
    torch.testing.assert_close(losses.cpu(), here.losses(candidates(5)), rtol=1e-5, atol=0)
    torch.testing.assert_close(there.model.k.grad.cpu(), here.model.k.grad, rtol=1e-4, atol=0)


@on_hardware
@pytest.mark.parametrize("method", ["auto", "random_search"])
def test_fit_returns_on_the_models_device(method):
    data = sysid.Data(DATA)
    here, there = (
        sysid.fit(CASES["explicit"]().to(device), data, seed=0, method=method) for device in ("cpu", "cuda")
    )
    assert there.params["k"].is_cuda
    assert there.stderr["k"].is_cuda
    assert there.loss == pytest.approx(here.loss, rel=1e-5)
    assert there.predict(data)["c"].to_numpy() == pytest.approx(here.predict(data)["c"].to_numpy(), rel=1e-3)
    assert "k[0]" in str(there)
