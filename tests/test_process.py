"""What the library does to the process around it: caches, memory, threads, forks and global state."""

import gc
import itertools
import math
import os
import random
import subprocess
import sys
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.distributions import Distribution, Normal
from torch.utils.data import DataLoader

import torchsysid as sysid
from tests.building import ode, zeros
from tests.problems import SMALL
from torchsysid.compiler import cache, graph, native
from torchsysid.ode import programs

DAE = """
import sys, torch, torchsysid as sysid
from tests.building import ode, zeros
model = ode(lambda k, t, x: torch.stack([-k[0] * x[1], x[1] - x[0]]), [1.0, 0.0], algebraic=("y",))
result = sysid.fit(model, sysid.Data({"t": [1, 2], "x": [0.5, 0.25], "y": [0.5, 0.25]}), seed=0)
heavy = ("numba", "botorch", "matplotlib", "torch._dynamo")
print(f"{model.k.item():.6f}", [name for name in heavy if name in sys.modules])
"""


def test_warm_cache_serves_new_processes_without_heavy_imports():
    def start():
        return subprocess.Popen(
            [sys.executable, "-c", DAE], cwd=Path(__file__).parents[1], stdout=subprocess.PIPE, text=True
        )

    assert [run.communicate()[0].split()[0] for run in (start(), start())] == ["0.693147"] * 2
    assert start().communicate()[0].strip() == "0.693147 []"


def power_law(exponent):
    """A structure that no other test has compiled, and its loss."""
    programs.programs_of.cache_clear()
    return sysid.Problem(ode(lambda k, t, x: k * t**exponent, [0.0]), zeros([1.0])).loss().item()


@pytest.mark.parametrize(
    "damage", [lambda code: code[: len(code) // 2], lambda code: code[:-9] + b"overwrite", lambda code: b""]
)
def test_damaged_cache_costs_only_a_compile(damage, tmp_path, monkeypatch):
    power_law(2)  # the stepper itself is loaded now
    monkeypatch.setenv("TORCHSYSID_CACHE", str(tmp_path))
    power_law(3)
    (entry,) = tmp_path.iterdir()
    whole = entry.read_bytes()
    entry.write_bytes(damage(whole))
    assert power_law(3) == pytest.approx(1 / 16)
    assert entry.read_bytes() == whole


def test_cache_that_cannot_be_written_costs_only_a_compile(tmp_path, monkeypatch):
    power_law(2)
    (tmp_path / "file").touch()
    monkeypatch.setenv("TORCHSYSID_CACHE", str(tmp_path / "file" / "cache"))
    assert power_law(4) == pytest.approx(1 / 25)


def test_disk_cache_is_bounded_and_spares_other_files(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHSYSID_CACHE", str(tmp_path))
    monkeypatch.setattr(cache, "MOST_CACHED", 10)
    (tmp_path / "notes.bin").touch()
    for number in range(600):
        cache.cached(str(number), lambda: b"code")
    assert len(list(tmp_path.iterdir())) < 300
    assert (tmp_path / "notes.bin").exists()


@pytest.mark.skipif(not os.path.exists("/proc/self/statm"), reason="reads Linux's count of resident pages")
def test_a_thousand_changing_models_leak_nothing(tmp_path, monkeypatch):
    power_law(2)
    monkeypatch.setenv("TORCHSYSID_CACHE", str(tmp_path))
    chains = itertools.product([torch.neg, torch.abs, torch.square, torch.relu], repeat=5)

    def use(count):
        for number, (a, b, c, d, e) in enumerate(itertools.islice(chains, count)):
            model = ode(lambda k, t, x, fs=(a, b, c, d, e): -k * fs[0](fs[1](fs[2](fs[3](fs[4](x))))), [0.1])
            assert math.isfinite(
                sysid.Problem(model, zeros(np.arange(1, 3 + number % 7) / 100)).loss().item()
            )
        gc.collect()
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        kernels = sum(type(item) is native.Routines for item in gc.get_objects())
        return pages * os.sysconf("SC_PAGE_SIZE"), kernels, len(graph._nodes)

    before, after = use(200), use(800)
    assert after[0] - before[0] < 20e6
    assert after[1] <= before[1]
    assert after[2] < before[2] + 500


def lynx_hare_loss(seed):
    return sysid.fit(SMALL["lynx_hare"].model(), SMALL["lynx_hare"].data(), seed=seed).loss


def test_fits_in_several_threads_equal_those_in_one():
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lynx_hare_loss, range(6))) == list(map(lynx_hare_loss, range(6)))


class Fits:
    def __len__(self):
        return 2

    def __getitem__(self, seed):
        return lynx_hare_loss(seed)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")
def test_fits_in_a_forked_data_loader():
    expected = [lynx_hare_loss(seed) for seed in range(2)]
    loader = DataLoader(Fits(), batch_size=None, num_workers=2, multiprocessing_context="fork", timeout=120)
    assert list(loader) == expected


class Level(sysid.StateSpace):
    outputs = ("x",)

    def __init__(self):
        super().__init__()
        self.noise = sysid.Parameter(bounds=(0.1, 3))

    def initial(self):
        return Normal(0.0, 1.0)

    def transition(self, t, x):
        return Normal(x, 0.1)

    def observe(self, t, x):
        return Normal(x, self.noise)


def global_state():
    return (
        torch.get_rng_state().tolist(),
        np.random.get_state()[1].tolist(),
        random.getstate(),
        torch.get_default_dtype(),
        torch.get_num_threads(),
        torch.is_grad_enabled(),
        list(warnings.filters),
        np.geterr(),
        Distribution._validate_args,
    )


def use_everything():
    data = sysid.Data({"t": range(8), "x": [1.1, 0.4, 0.3, 0.2, -0.1, 0.1, 0.0, -0.2]})
    for engine in ("compiled", "torch"):
        model = ode(lambda k, t, x: -k * x, [1.0], bounds=(0.1, 3))
        result = sysid.fit(model, data, engine=engine, rtol=1e-5, max_evaluations=400)
        sysid.particle_filter(Level(), data, particles=50, engine=engine)
    result = sysid.fit(model, data)
    result.profile("k"), result.bootstrap(20), result.predict(data), str(result)
    sysid.odeint(model, torch.ones(1), torch.arange(3.0)).sum().backward()
    sysid.simulate(Level(), range(5))
    sysid.fit(Level(), data, particles=100, max_evaluations=40)
    sysid.sample_posterior(model, data, draws=200, chains=2)


def test_global_state_is_left_alone():
    code = (
        "from tests.test_process import *\n"
        "before = global_state()\n"
        "use_everything()\n"
        "print([number for number, (a, b) in enumerate(zip(before, global_state())) if a != b])"
    )
    run = subprocess.run(
        [sys.executable, "-c", code], cwd=Path(__file__).parents[1], capture_output=True, text=True
    )
    assert run.stdout.strip() == "[]", run.stderr


def test_a_simulated_model_is_freed_and_never_stale():
    model = ode(lambda k, t, x: -k * x, [1.0])
    for rate in (1.0, 2.0):
        model.k.data.fill_(rate)
        assert sysid.simulate(model, [1.0])["x"][0] == pytest.approx(math.exp(-rate))
    model.k = sysid.Parameter([3.0])
    assert sysid.simulate(model, [1.0])["x"][0] == pytest.approx(math.exp(-3))
    model.forward, model.states = lambda t, x: model.k, ("v",)
    assert sysid.simulate(model, [1.0])["v"][0] == pytest.approx(4)
    del model.forward
    alive, model = weakref.ref(model), None
    gc.collect()
    assert alive() is None
