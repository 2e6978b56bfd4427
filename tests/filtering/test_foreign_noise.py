"""Noise that does not come from torch reaches each particle by itself, wherever its generator hides."""

import functools
import random
import types

import numba
import numpy as np
import pytest
import scipy.stats as st

import torchsysid as sysid
from tests.filtering.linear_gaussian import scalar_data, scalar_truth
from tests.filtering.test_behaviour import scalar_with, series
from torchsysid.compiler.errors import NotCompiledWarning

RARE = 0.05
HELPERS = types.ModuleType("helpers")
HELPERS.rng = np.random.default_rng(0)
SETTINGS = {"noise": [types.SimpleNamespace(rng=random.Random(0))]}


class Slotted:
    __slots__ = ("rng",)
    shared = np.random.RandomState(0)

    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __call__(self):
        return self.rng.random()


def by_default(rng=np.random.default_rng(0)):  # noqa: B008
    return rng.random()


def yielded():
    rng = np.random.default_rng(0)
    while True:
        yield rng.random()


def frozen_law():
    law = st.uniform()
    law.random_state = np.random.default_rng(0)
    return law.rvs


UNIFORMS = {
    "a method of a generator": np.random.default_rng(0).random,
    "an object's slot": Slotted(),
    "another class": lambda: Slotted.shared.rand(),
    "a module": lambda: HELPERS.rng.random(),
    "a helper's nested global": lambda: SETTINGS["noise"][0].rng.random(),
    "a default argument": by_default,
    "a Python generator": functools.partial(next, yielded()),
    "a frozen law of SciPy": frozen_law(),
    "SciPy's global": lambda: st.uniform.rvs(),
    "made on the spot": lambda: np.random.default_rng().random(),
    "the system": random.SystemRandom().random,
}


def moved(jump, engine):
    """The mean state after a jump in a late branch."""
    model = scalar_with(initial=lambda self: 0.0, transition=lambda self, t, x: x + jump() if t > 1 else x)
    return sysid.particle_filter(model, series(0, 0, np.nan), particles=400, seed=0, engine=engine).mean[2]


def test_noise_from_numpy_is_not_frozen():
    rng, data = np.random.default_rng(1), scalar_data(4)
    model = scalar_with(transition=lambda self, t, x: self.phi * x + self.sigma * rng.normal())
    with pytest.warns(NotCompiledWarning, match="do not come from torch"):
        result = sysid.particle_filter(model, data, particles=300, seed=0)
    assert result.log_likelihood.item() == pytest.approx(
        scalar_truth(data.column("y"))["terms"].sum(), abs=0.4
    )


@pytest.mark.filterwarnings("ignore::torchsysid.compiler.errors.NotCompiledWarning")
@pytest.mark.parametrize("engine", ["auto", "torch"])
class TestLateBranch:
    @pytest.mark.parametrize("uniform", UNIFORMS.values(), ids=UNIFORMS)
    def test_a_rare_jump_reaches_some_particles(self, uniform, engine):
        assert 0 < moved(lambda: float(uniform() < RARE), engine) < 3 * RARE  # shared, it would be 0 or 1

    @pytest.mark.parametrize("compiled", [True, False])
    def test_noise_with_no_generator_in_sight_averages_out(self, compiled, engine):
        drawn_before = iter(np.random.default_rng(0).random(10_000))
        uniform = numba.njit(lambda: np.random.random()) if compiled else drawn_before.__next__
        uniform()
        assert abs(moved(lambda: np.copysign(1 + uniform(), uniform() - 0.5), engine)) < 0.45


def test_a_generator_that_is_held_but_not_used_does_no_harm():
    model = scalar_with()
    model.helper, model.history = Slotted(), [[float(k)] for k in range(1000)]
    assert sysid.particle_filter(model, series(0, 1)).engine == "compiled"
