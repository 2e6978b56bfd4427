"""Failures, seeds, changes of the model, the ways to write one, and bad input."""

import copy
import gc
import math
import pickle
import tracemalloc
import warnings
import weakref

import numpy as np
import pytest
import scipy.stats as st
import torch
from torch import distributions as dist

import torchsysid as sysid
from tests.filtering.linear_gaussian import (
    Bootstrap,
    Guided,
    Scalar,
    Simulator,
    assert_unbiased,
    repeated,
    scalar_data,
    scalar_truth,
    vector_table,
)
from tests.filtering.particle_checks import CASES, Drawn, Epidemic
from torchsysid.compiler.errors import NotCompiledWarning
from torchsysid.filtering.compiled import cpu

engines = pytest.mark.parametrize("engine", ["compiled", "torch"])


def scalar_with(**methods):
    return type("Changed", (Scalar,), methods)()


def series(*y):
    return sysid.Data({"y": np.array(y, dtype=float)}, time=None)


@engines
def test_a_candidate_whose_weights_vanish_fails_alone_and_names_the_row(engine):
    model = Drawn(lambda one: one)
    model.observe = lambda t, x: dist.Uniform(-x, x)
    result = sysid.particle_filter(
        model, series(0, 1, 3, 0), theta=[[4], [2], [math.nan], [5]], engine=engine
    )
    assert result.log_likelihood.tolist() == pytest.approx(
        [-4 * math.log(8), -math.inf, -math.inf, -4 * math.log(10)]
    )
    assert result.ess[1].isnan().tolist() == [False, False, True, True]
    assert "t = 2 (column 'y', row 2)" in result.message
    with pytest.raises(ValueError, match="nothing to smooth"):
        result.smooth()


@engines
@pytest.mark.parametrize("validate", [True, False])
def test_an_invalid_rate_has_no_weight_even_without_validation(validate, engine):
    model = Drawn(lambda one: dist.Normal(0, one))
    model.observe = lambda t, x: dist.Poisson(x, validate_args=validate)
    result = sysid.particle_filter(model, series(0), particles=50_000, seed=0, engine=engine)
    assert result.log_likelihood.item() == pytest.approx(0.5 + st.norm.logcdf(-1), abs=0.03)
    assert result.mean.item() > 0


@engines
@pytest.mark.parametrize(
    "law",
    [
        lambda one: dist.Normal(0, one),
        lambda one: dist.Poisson(one),
        lambda one: dist.Binomial(5, one / 2),
        lambda one: torch.normal(0.0, one),
        lambda one: dist.Gamma(one, 1),
        lambda one: dist.MultivariateNormal(torch.zeros(2), one * torch.eye(2)),
        lambda one: one.sqrt(),
    ],
)
def test_a_bad_argument_of_a_draw_fails_its_candidate_alone(law, engine):
    losses = sysid.Problem(Drawn(law), series(0, 0), engine=engine).losses(
        torch.tensor([[1.0], [-1.0], [math.nan]])
    )
    assert losses.tolist() == pytest.approx([math.log(2 * math.pi), math.inf, math.inf])


@engines
def test_a_model_may_refuse_a_candidate(engine):
    def initial(self):
        if self.phi > 0.9:
            raise ValueError("too persistent")
        return dist.Normal(0, 1)

    problem = sysid.Problem(scalar_with(initial=initial), series(0), particles=5, engine=engine)
    assert problem.losses(torch.tensor([[0.5, 1], [0.95, 1]])).isfinite().tolist() == [True, False]


@engines
def test_an_outlier_far_beyond_underflow_is_finite(engine):
    result = sysid.particle_filter(Scalar(), series(0, 1e4, 0), seed=0, engine=engine)
    assert -1.1e8 < result.log_likelihood < -1e8
    assert result.mean.isfinite().all()


@engines
def test_a_seed_fixes_the_noise_and_leaves_torch_alone(engine):
    state, threads, theta = torch.get_rng_state(), torch.get_num_threads(), torch.full((6, 1), 2.0)
    problem = sysid.Problem(Epidemic(), CASES, particles=200, seed=1, engine=engine)
    twins = copy.deepcopy(problem), pickle.loads(pickle.dumps(problem))
    first = problem.losses(theta)
    assert len({*first.tolist(), *problem.losses(theta).tolist()}) == 12
    try:
        for count, twin in enumerate(twins, 2):
            torch.set_num_threads(count)
            assert torch.equal(twin.losses(theta), first)
    finally:
        torch.set_num_threads(threads)
    seeds = torch.tensor([5, -6, 7])
    assert problem.filter.losses(theta[:3], seeds=seeds)[1] == problem.filter.losses(
        theta[:1], seeds=seeds[1:2]
    )
    assert torch.equal(state, torch.get_rng_state())


def test_changes_count_at_once_without_a_new_compile(monkeypatch):
    spread = [0.7]
    model = scalar_with(observe=lambda self, t, x: dist.Normal(self.shift + self.gain * x, spread[0]))
    model.shift = 0.0
    model.register_buffer("gain", torch.tensor(0.0))
    problem = sysid.Problem(model, series(1), engine="compiled")
    assert problem.loss().item() == pytest.approx(-st.norm(0, 0.7).logpdf(1))
    monkeypatch.setattr(cpu, "Routines", None)
    model.shift, spread[0] = 3.0, 2.0
    assert problem.loss().item() == pytest.approx(-st.norm(3, 2).logpdf(1))
    model.gain += 1
    assert problem.loss().item() == pytest.approx(-st.norm(3, 5**0.5).logpdf(1), abs=0.08)


def test_an_unchanged_model_is_not_traced_again_and_can_be_freed():
    model = Simulator()
    likelihood = sysid.Problem(model, sysid.Data(vector_table())).filter
    assert likelihood._traced() is likelihood._traced()
    alive = weakref.ref(model)
    del model, likelihood
    gc.collect()
    assert alive() is None


def test_what_cannot_compile_warns_once_and_runs_in_torch():
    model = scalar_with(observe=lambda self, t, x: dist.Normal(x + 0 * math.cos(t), 0.7))
    data = scalar_data(8)
    with pytest.warns(NotCompiledWarning, match="test_behaviour.py") as warned:
        problem = sysid.Problem(model, data, seed=0)
        losses = [problem.loss().item() for _ in range(2)]
    assert (len(warned), problem.engine) == (1, "torch")
    assert losses == pytest.approx([-scalar_truth(data.column("y"))["terms"].sum()] * 2, abs=0.5)
    with pytest.raises(ValueError, match="cannot compile"):
        sysid.particle_filter(model, data, engine="compiled")


@engines
def test_python_branches_on_the_state_and_the_row(engine):
    def transition(self, t, x):
        if t < 2:
            return x
        return torch.randn(()) + 3 if x > 0 else torch.tensor(-1.0)

    model = scalar_with(transition=transition, observe=lambda self, t, x: dist.Normal(0, 1))
    count = 20_000 if engine == "compiled" else 300
    mean = sysid.particle_filter(model, series(0, 0, 0), particles=count, seed=0, engine=engine).mean
    assert mean[1] == mean[0]
    assert mean[2].item() == pytest.approx(1, abs=10 / count**0.5)


@engines
def test_a_hidden_markov_chain_matches_the_forward_algorithm(engine):
    moves, rates, season = np.array([[0.9, 0.1], [0.3, 0.7]]), np.array([2.0, 7.0]), np.array([1, 1.5, 0.5])

    class Regimes(sysid.StateSpace):
        outputs = "y"

        def __init__(self):
            super().__init__()
            self.rates = sysid.Parameter(rates)

        def initial(self):
            return dist.Categorical(torch.ones(2))

        def transition(self, t, x):
            return dist.Categorical(torch.tensor(moves)[x])

        def observe(self, t, x):
            return dist.Poisson(self.rates[x] * torch.tensor(season)[t % 3])

    y, belief = [1, 4, 3, 8, 9, 1, 2], np.array([0.5, 0.5])
    for t, count in enumerate(y):
        belief = (belief @ moves if t else belief) * st.poisson(rates * season[t % 3]).pmf(count)
    with warnings.catch_warnings(action="error"):
        result = repeated(Regimes(), series(*y), 300, particles=100, engine=engine)
    assert_unbiased(result.log_likelihood, np.log(belief.sum()))
    smoothed = sysid.particle_filter(Regimes(), series(*y), seed=0, engine=engine).smooth()
    assert smoothed.mean[-1].item() == pytest.approx(belief[1] / belief.sum(), abs=0.06)


@engines
def test_a_float32_network_is_part_of_a_model(engine):
    model = scalar_with(transition=lambda self, t, x: dist.Normal(self.layer(x[None]), self.sigma))
    model.layer = torch.nn.Linear(1, 1, bias=False)
    model.layer.weight.data.fill_(0.5)
    data = scalar_data(6)
    assert_unbiased(
        repeated(model, data, 200, particles=100, engine=engine).log_likelihood,
        scalar_truth(data.column("y"), phi=0.5)["terms"].sum(),
    )


def test_memory_does_not_grow_with_rows_times_particles(monkeypatch):
    kept, blank = [], cpu.Runs.blank
    monkeypatch.setattr(cpu.Runs, "blank", lambda *args: kept.append(blank(*args)) or kept[-1])
    data, model = scalar_data(2000), Scalar()
    sysid.particle_filter(model, data, particles=1)
    tracemalloc.start()  # it sees NumPy's arrays, and the results are torch's
    sysid.particle_filter(model, data, particles=20_000)
    peak = tracemalloc.get_traced_memory()[1] + sum(tensor.nbytes for tensor in vars(kept[-1]).values())
    tracemalloc.stop()
    assert peak < 8 * 20 * (2000 + 20_000)


def test_smoothing_uses_the_filtered_parameters_and_notices_other_changes():
    model, data = Scalar(), scalar_data()
    result = sysid.particle_filter(model, data, seed=0)
    before = result.smooth()
    model.phi.data.fill_(0)
    assert torch.equal(result.smooth().mean, before.mean)
    assert repeated(model, data, 3).smooth().lower.shape == (3, 25)
    model.observe = lambda t, x: dist.Normal(x, 2)
    with pytest.raises(RuntimeError, match="changed"):
        result.smooth()


@engines
def test_simulate_follows_the_model_in_the_order_of_the_rows(engine):
    frame = sysid.simulate(Scalar(), np.arange(1500)[::-1].copy(), seed=0, engine=engine)
    x, y = frame["x"].to_numpy()[::-1], frame["y"].to_numpy()[::-1]
    assert np.std(x[1:] - 0.8 * x[:-1]) == pytest.approx(0.6, rel=0.08)
    assert np.std(y - x) == pytest.approx(0.7, rel=0.08)
    table = {"t": [0, 1], "push": [0, 1]}
    first, second = (sysid.simulate(Bootstrap(), sysid.Data(table), seed=3, engine=engine) for _ in range(2))
    assert list(first) == ["t", "position", "speed", "a", "b"]
    assert first.equals(second)


@engines
def test_simulated_experiments_are_independent_and_a_failure_names_its_row(engine):
    table = {"experiment": np.repeat(np.arange(300), 2), "t": [0, 1] * 300}
    x = sysid.simulate(Scalar(), sysid.Data(table), seed=0, engine=engine)["x"].to_numpy()
    assert np.std(x[1::2] - 0.8 * x[::2]) == pytest.approx(0.6, rel=0.17)
    assert abs(np.corrcoef(x[1:-1:2], x[2::2])[0, 1]) < 0.24
    model = scalar_with(observe=lambda self, t, x: dist.Normal(x, 2.5 - t))
    with pytest.raises(ValueError, match="observe failed at t = 3"):
        sysid.simulate(model, np.arange(5), engine=engine)


def test_a_mixture_whose_outputs_share_their_weights_can_be_simulated():
    def observe(self, t, x):
        parts = dist.Normal(torch.tensor([[0.0, 10], [0, 10]]), 0.1)
        return dist.MixtureSameFamily(dist.Categorical(torch.ones(2)), parts)

    frame = sysid.simulate(scalar_with(observe=observe, outputs=("a", "b")), np.arange(100), seed=0)
    assert 0.25 < np.mean(abs(frame["a"] - frame["b"]) > 5) < 0.75


class Unweighable(Guided):
    transition = Simulator.transition


@engines
@pytest.mark.parametrize(
    ("model", "data", "options", "message"),
    [
        (scalar_with(outputs=None), series(0), {}, "must name the columns"),
        (scalar_with(observe=lambda self, t, x: x), series(0), {}, "must return a torch distribution"),
        (scalar_with(observe=lambda self, t, x: dist.Normal(x.expand(2), 1)), series(0), {}, "1 output"),
        (scalar_with(transition=lambda self, t, x: x.expand(2)), series(0), {}, "keep its size"),
        (scalar_with(transition=lambda self, t, x: None), series(0), {}, "one distribution or one tensor"),
        (scalar_with(states=("a", "b")), series(0), {}, "2 name"),
        (sysid.StateSpace(), series(0), {}, "must define initial"),
        (Unweighable(), sysid.Data(vector_table()), {}, "needs the density"),
        (Scalar(), series(math.nan), {}, "no measurement"),
        (Scalar(), {"y": [0]}, {}, "sysid.Data"),
        (Scalar(), sysid.Data({"y": [0]}, time=None, sd={"y": 1}), {}, "sd="),
        (Bootstrap(), sysid.Data(vector_table() | {"push": [math.nan] * 15}), {}, "input is missing"),
        (Bootstrap(), sysid.Data(vector_table() | {"t": [0] * 15}), {}, "several runs"),
        (Scalar(), series(0), {"particles": 0}, "whole number of at least 1"),
        (Scalar(), series(0), {"resample_below": 500}, "share of the particles"),
        (Scalar(), series(0), {"theta": [1]}, "theta must have the shape"),
    ],
)
def test_bad_input_is_named(model, data, options, message, engine):
    with pytest.raises((TypeError, ValueError), match=message):
        sysid.particle_filter(model, data, engine=engine, **options)


@engines
def test_a_measurement_that_no_parameters_could_explain_is_named_with_its_cause(engine):
    model = scalar_with(observe=lambda self, t, x: dist.Poisson(x.exp()))
    with pytest.warns(RuntimeWarning, match=r"row 2: 2.5 is impossible under Poisson.*Correct the cell"):
        result = sysid.particle_filter(model, series(1, 0, 2.5, 1), engine=engine)
    assert result.log_likelihood == -math.inf and "t = 2" in result.message
    with pytest.raises(ValueError, match=r"2\.5 is impossible under Poisson"):
        result.smooth()
