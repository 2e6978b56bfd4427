"""The torch.optim contract, for every optimizer that needs only losses."""

import copy
import functools
import io
import math
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

import torchsysid as sysid
from torchsysid.optim import GPO, SPSA, AdaptiveRandomSearch

# name -> the optimizer, and the steps in which it solves Bowl to 1e-2
KINDS = {
    "search": (AdaptiveRandomSearch, 8),
    "classic": (functools.partial(AdaptiveRandomSearch, classic=True), 250),
    "spsa": (SPSA, 60),
    "gpo": (GPO, 8),
}


@pytest.fixture(params=KINDS)
def kind(request):
    return request.param


@pytest.fixture
def make(kind):
    return KINDS[kind][0]


class Bowl(nn.Module):
    """A plain module whose minimum is at (0.3, -0.6). It records where it was evaluated."""

    def __init__(self, dtype=torch.float64):
        super().__init__()
        self.a = nn.Parameter(torch.tensor(0.9, dtype=dtype))
        self.b = nn.Parameter(torch.tensor([0.0], dtype=dtype))
        self.seen = []

    def point(self):
        return self.a.item(), self.b.item()

    def forward(self):
        self.seen.append(self.point())
        return (self.a - 0.3) ** 2 + 2 * (self.b[0] + 0.6) ** 2


def steps(optimizer, closure, count):
    return [optimizer.step(closure) for _ in range(count)][-1]


@pytest.mark.parametrize(("dtype", "bounds"), [(torch.float32, (-1, 1)), (torch.float64, None)])
def test_it_minimises_a_plain_module(make, kind, dtype, bounds):
    model = Bowl(dtype)
    optimizer = make(model.parameters(), bounds=bounds, seed=0)
    loss = steps(optimizer, model, KINDS[kind][1])
    assert isinstance(optimizer, torch.optim.Optimizer)
    assert optimizer.evaluations == len(model.seen)
    assert model.point() == pytest.approx((0.3, -0.6), abs=1e-2)
    assert model.a.dtype == dtype
    assert loss.item() == pytest.approx(model().item(), abs=1e-3)


def test_backward_a_float_or_a_population_score_change_nothing(make):
    def with_backward(model):
        model.zero_grad()
        loss = model()
        loss.backward()
        return loss

    def population(model):
        def closure():
            raise AssertionError("score must be used instead")

        def score(parameters, values):
            assert [id(p) for p in parameters] == [id(model.a), id(model.b)]
            assert not torch.is_grad_enabled()
            return (values[:, 0] - 0.3) ** 2 + 2 * (values[:, 1] + 0.6) ** 2

        closure.score = score
        return closure

    ends = set()
    for wrap in (lambda m: m, lambda m: lambda: with_backward(m), lambda m: lambda: m().item(), population):
        model = Bowl()
        optimizer = make(model.parameters(), seed=1)
        with torch.no_grad():
            steps(optimizer, wrap(model), 2)
        ends.add(tuple(model.point()))
    assert len(ends) == 1


def test_it_never_evaluates_outside_bounds_that_float32_cannot_hold(make, kind):
    model = Bowl(torch.float32)
    groups = [{"params": [model.a], "bounds": (0.7, 1.1)}, {"params": [model.b], "bounds": (-0.1, None)}]
    steps(make(groups, seed=0), model, KINDS[kind][1])
    assert all(0.7 <= a <= 1.1 and b >= -0.1 for a, b in model.seen)
    assert model.point() == pytest.approx((0.7, -0.1), abs=0.02)


def test_a_parameter_keeps_its_own_bounds_inside_wider_ones_and_a_fixed_one_stays(make):
    model = Bowl()
    model.a = sysid.Parameter(0.9, bounds=(0.5, 2))
    model.b.requires_grad_(False)
    steps(make(model.parameters(), bounds=(-1, 1), seed=0), model, 3)
    assert all(0.5 <= a <= 1 and b == 0 for a, b in model.seen)


def test_lr_is_a_step_in_the_unit_box_for_each_group_and_follows_a_scheduler(make):
    def first_moves(factor):
        model = Bowl()
        groups = [{"params": [model.a], "lr": 1e-3}, {"params": [model.b]}]
        optimizer = make(groups, lr=1e-6, bounds=(-50, 50), seed=0)
        torch.optim.lr_scheduler.ConstantLR(optimizer, factor)
        optimizer.step(model)
        return np.abs(np.array(model.seen) - (0.9, 0)).max(axis=0) / 100

    full, tenth = first_moves(1.0), first_moves(0.1)
    assert 1e-5 < full[0] < 5e-3
    assert 1e-8 < full[1] < 5e-6
    assert tenth == pytest.approx(full / 10, rel=0.05)


def test_hooks_run_once_a_step(make):
    model, calls = Bowl(), []
    optimizer = make(model.parameters(), seed=0)
    optimizer.register_step_pre_hook(lambda *_: calls.append("pre"))
    optimizer.register_step_post_hook(lambda *_: calls.append("post"))
    optimizer.step(closure=model)
    assert calls == ["pre", "post"]


@pytest.mark.parametrize("bounds", [None, (np.float64(-1), np.array([1.0]))])
def test_a_resumed_copied_or_pickled_run_is_the_unbroken_one(make, bounds):
    model = Bowl(torch.float32)
    optimizer = make([{"params": [model.a]}, {"params": [model.b], "bounds": bounds}], seed=2)
    steps(optimizer, model, 2)
    copies = [copy.deepcopy((model, optimizer)), pickle.loads(pickle.dumps((model, optimizer)))]
    weights, state = copy.deepcopy(model.state_dict()), optimizer.state_dict()
    steps(optimizer, model, 2)

    file = io.BytesIO()
    torch.save(state, file)  # late, to show that later steps left it alone
    file.seek(0)
    resumed = Bowl(torch.float32)
    other = make([{"params": [resumed.a]}, {"params": [resumed.b]}], seed=99)
    resumed.load_state_dict(weights)
    other.load_state_dict(torch.load(file, weights_only=True))
    for twin, its_optimizer in [*copies, (resumed, other)]:
        steps(its_optimizer, twin, 2)
        assert twin.seen == model.seen[-len(twin.seen) :]
        assert twin.point() == model.point()
        assert its_optimizer.evaluations == optimizer.evaluations


def test_it_draws_only_on_its_own_generator(make):
    runs = []
    for seed in (5, 5, 6, None):
        model = Bowl()
        torch.rand(1)
        before = torch.get_rng_state(), np.random.get_state()[1].copy()
        steps(make(model.parameters(), seed=seed), model, 2)
        assert torch.equal(before[0], torch.get_rng_state())
        assert (before[1] == np.random.get_state()[1]).all()
        runs.append(model.seen)
    assert runs[0] == runs[1] != runs[2]


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_after_an_exception_the_model_holds_no_trial_and_the_run_goes_on(make, kind, error):
    model = Bowl()
    optimizer = make(model.parameters(), bounds=(-1, 1), seed=0)
    steps(optimizer, model, 2)
    before, limit = model().item(), len(model.seen) + 1

    def failing():
        if len(model.seen) >= limit:
            raise error
        return model()

    with pytest.raises(error):
        optimizer.step(failing)
    assert model().item() <= before
    steps(optimizer, model, KINDS[kind][1])
    assert model.point() == pytest.approx((0.3, -0.6), abs=1e-2)


@pytest.mark.parametrize("failure", [math.nan, -math.inf])
def test_losses_that_are_not_finite_are_failures(make, kind, failure):
    model = Bowl()
    optimizer = make(model.parameters(), bounds=(-1, 1), seed=0)
    steps(optimizer, lambda: failure, 1)
    assert model.point() == pytest.approx((0.9, 0))
    loss = steps(
        optimizer, lambda: failure if model.a < 0.1 or model.b > 0.2 else model(), 2 * KINDS[kind][1]
    )
    assert loss.isfinite()
    assert model.point() == pytest.approx((0.3, -0.6), abs=0.03)


def test_a_closure_that_returns_none_skips_the_step(make):
    model = Bowl()
    optimizer = make(model.parameters(), seed=0)
    with pytest.warns(UserWarning, match="returned None"):
        assert optimizer.step(lambda: None) is None
    assert model.point() == (0.9, 0)


def test_a_group_added_later_joins_the_search(make, kind):
    model = Bowl()
    optimizer = make([model.a], bounds=(-1, 1), seed=0)
    steps(optimizer, model, 2)
    optimizer.add_param_group({"params": [model.b]})
    steps(optimizer, model, KINDS[kind][1])
    assert model.point() == pytest.approx((0.3, -0.6), abs=1e-2)


@pytest.mark.parametrize("kind", ["search", "classic", "spsa"])
def test_losses_of_different_batches_are_never_compared(make, kind):
    model = Bowl()
    optimizer = make(model.parameters(), seed=0)
    for batch in range(2 * KINDS[kind][1]):
        before = model().item()
        optimizer.step(lambda offset=10.0 * batch: model() + offset)
        assert model().item() <= before
    assert model.point() == pytest.approx((0.3, -0.6), abs=1e-2)


@pytest.mark.parametrize("kind", ["search", "classic", "spsa"])
def test_values_set_between_steps_are_taken_up(make):
    model = Bowl()
    optimizer = make(model.parameters(), seed=0)
    optimizer.step(model)
    model.load_state_dict({"a": torch.tensor(0.3001), "b": torch.tensor([-0.6])})
    optimizer.step(model)
    assert model().item() < 1.1e-8


def test_bad_input_names_its_cause(make):
    model = Bowl()
    with pytest.raises(ValueError, match="reversed"):
        make(model.parameters(), bounds=(1, 0))
    with pytest.raises(ValueError, match=r"a is 0\.9, outside its bounds"):
        make(model.named_parameters(), bounds=(-0.5, 0.5))
    with pytest.raises(ValueError, match="do not broadcast"):
        make(model.parameters(), bounds=([0, 0, 0], 1))
    with pytest.raises(ValueError, match="lr is a step"):
        make(model.parameters(), lr=0)
    with pytest.raises(ValueError, match="shared by all groups"):
        make([{"params": [model.a], "distributed": False}])
    with pytest.raises(TypeError, match="momentum"):
        make(model.parameters(), momentum=0.9)
    with pytest.raises(TypeError, match="needs a function"):
        make(model.parameters()).step()
    with pytest.raises(ValueError, match="one number"):
        make(model.parameters()).step(lambda: torch.zeros(3))
    with pytest.raises(ValueError, match="no free parameter"):
        make(model.requires_grad_(False).parameters()).step(model)


def test_importing_the_optimizers_and_searching_loads_nothing_heavy():
    script = """
import sys, torch, torchsysid.optim
from torchsysid.optim.search import Search
search = Search(torch.rand(2, 2), torch.zeros(2), torch.ones(2), step=0.3, generator=torch.Generator())
search.step(lambda points: points.sum(1))
print([name for name in ("botorch", "gpytorch", "torch._dynamo") if name in sys.modules])
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_a_cuda_model_takes_the_steps_of_a_cpu_one(make):
    ends = []
    for device in ("cpu", "cuda"):
        model = Bowl().to(device)
        optimizer = make(model.parameters(), bounds=(-1, 1), seed=0)
        steps(optimizer, model, 2)
        closure = sysid.optim.vmap_closure(model, lambda m=model: (m.a - 0.3) ** 2 + 2 * (m.b[0] + 0.6) ** 2)
        assert optimizer.step(closure).device.type == model.a.device.type == device
        ends.append(model.point())
    assert ends[0] == pytest.approx(ends[1], abs=1e-4)
