"""The compiled engine gives the eager answer, or steps aside."""

import collections
import math
import warnings

import numpy as np
import pytest
import torch

import torchsysid as sysid
from tests.building import ENGINES, exact, loss_and_gradient, ode, zeros
from torchsysid.compiler import native
from torchsysid.compiler.errors import NotCompiledWarning

DATA = zeros([1.0], "x", "y")
FACTOR = 1.0


def decay(k):
    return torch.exp(-2 * k[0]) + torch.exp(-2 * k[1].exp())


def written(k, t, x):
    dx = torch.zeros(2)
    dx[0] = -k[0] * x[0]
    dx[1] -= k[1].exp() * x[1]
    return dx


COMPILED = {
    "tensor of tensors": lambda k, t, x: torch.tensor([-k[0] * x[0], -k[1].exp() * x[1]]),
    "list": lambda k, t, x: [-k[0] * x[0], -k[1].exp() * x[1]],
    "float32 buffer": written,
    "float32 casts": lambda k, t, x: (
        -torch.stack([k[0], k[1].exp()]).float() * x.to(torch.float32) * torch.tensor(0.1) * 10
    ),
    "max": lambda k, t, x: torch.stack([-k[0] * max(x[0], 0), -k[1].exp() * x[1]]),
    "assert": lambda k, t, x: written(k, t, x) if k[0] > 0 else math.sqrt(-1),
}
ESCAPING = {
    "math": lambda k, t, x: torch.stack([-k[0] * x[0], -math.exp(k[1]) * x[1]]),
    "item": lambda k, t, x: torch.stack([-k[0].item() * x[0], -k[1].exp() * x[1]]),
    "tolist": lambda k, t, x: torch.stack([-k[0] * x.tolist()[0], -k[1].exp() * x[1]]),
    "numpy": lambda k, t, x: -np.array([k.numpy()[0], np.exp(k.numpy()[1])]) * x.numpy(),
    "time": lambda k, t, x: written(k, t, x) * 2 * float(t),
    "numpy of time": lambda k, t, x: written(k, t, x) * np.sin(t) / (1 - math.cos(1)),
    "sort": lambda k, t, x: written(k, t, x) + 0 * x.sort()[0],
}


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("name", COMPILED)
def test_common_spellings_compile_with_right_gradients(name, engine):
    found = loss_and_gradient(
        sysid.Problem(ode(COMPILED[name], [1.0, 1.0], k=[0.5, 0.2]), DATA, engine=engine, rtol=1e-10)
    )
    np.testing.assert_allclose(np.hstack(found), np.hstack(exact(decay, [0.5, 0.2])), rtol=1e-7)


@pytest.mark.parametrize("name", ESCAPING)
def test_escapes_step_aside_with_one_warning_and_right_gradients(name):
    model = ode(ESCAPING[name], [1.0, 1.0], k=[0.5, 0.2])
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        problem = sysid.Problem(model, DATA)
        found, losses = loss_and_gradient(problem), problem.losses([[0.5, 0.2], [1.0, 0.0]])
    ours = [warning for warning in seen if warning.category is NotCompiledWarning]
    assert (len(ours), problem.engine) == (1, "torch")
    assert f"test_tracing.py, line {ESCAPING[name].__code__.co_firstlineno}" in str(ours[0].message)
    np.testing.assert_allclose(np.hstack(found), np.hstack(exact(decay, [0.5, 0.2])), rtol=1e-6)
    assert losses[1].item() == pytest.approx(2 * math.exp(-2), rel=1e-6)
    with pytest.raises(ValueError, match="cannot compile"):
        sysid.Problem(model, DATA, engine="compiled")


class Changing(sysid.ODE):
    states, t0 = ("x",), 0

    def __init__(self, cell):
        super().__init__()
        self.k, self.fixed = sysid.Parameter(1.0), sysid.Parameter(1.0).requires_grad_(False)
        self.register_buffer("buffer", torch.ones(1))
        self.number, self.whole, self.array, self.cell, self.calls = 1.0, 1, np.ones(1), cell, 0

    def initial(self):
        return torch.ones(1)

    def forward(self, t, x):
        self.calls += 1
        rate = self.k * self.fixed * self.buffer * self.number * self.whole * torch.from_numpy(self.array)
        return -rate * FACTOR * self.cell() * x


def test_every_change_counts_at_once_without_a_compile(monkeypatch):
    box = [1.0]
    model = Changing(lambda: box[0])
    problem = sysid.Problem(model, zeros([0.01]), engine="compiled")
    problem.loss()
    monkeypatch.setattr(native, "cached", None)
    changes = [
        lambda: model.k.data.mul_(2),
        lambda: model.fixed.data.mul_(2),
        lambda: model.buffer.numpy().fill(2),
        lambda: setattr(model, "number", 2.0),
        lambda: setattr(model, "whole", 2),
        lambda: model.array.fill(2),
        lambda: monkeypatch.setitem(globals(), "FACTOR", 2.0),
        lambda: box.insert(0, 2.0),
    ]
    for count, change in enumerate(changes, 1):
        change()
        for _ in range(2):
            assert problem.loss().item() == pytest.approx(math.exp(-0.02 * 2**count), rel=1e-7)


def test_changes_of_structure_count_too():
    model = Changing(lambda: 1.0)
    problem = sysid.Problem(model, zeros([2.0]))
    model.fixed.requires_grad_(True)
    assert problem.names == ["k", "fixed"]
    model.t0 = 1
    assert problem.loss().item() == pytest.approx(math.exp(-2))
    model.forward = lambda t, x: -model.k * x**2
    assert problem.loss().item() == pytest.approx(0.25)


def test_exploring_branches_leaves_the_model_as_it_was():
    def rate(k, t, x):
        if t > 1e9:
            model.alarm = True
        return -x

    model = ode(rate, [1.0])
    assert sysid.Problem(model, zeros([1.0])).engine == "compiled"
    assert not hasattr(model, "alarm")


def test_many_branches_name_where():
    model = ode(lambda k, t, x: -x * sum(1 if t > j else 0 for j in range(-10, 0)) / 10, [1.0])
    with pytest.warns(NotCompiledWarning, match=r"torch\.where"):
        assert sysid.Problem(model, zeros([1.0])).loss().item() == pytest.approx(math.exp(-2), rel=1e-6)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("keep", [lambda k: k[0], torch.exp])
def test_tensor_computed_ahead_is_refused(keep, engine):
    model = ode(lambda k, t, x: -kept * x, [1.0])
    kept = keep(model.k)
    with pytest.raises(RuntimeError, match="Compute it in the method"):
        sysid.Problem(model, zeros([1.0]), engine=engine)


def test_tensor_kept_from_another_method_is_refused():
    kept = {}
    model = ode(lambda k, t, x: -kept["k"] * x, lambda k: kept.setdefault("k", 2 * k), states=("x",))
    with pytest.raises(RuntimeError, match="compute it where it is used"):
        sysid.Problem(model, zeros([1.0]))


@pytest.mark.parametrize("engine", ENGINES)
def test_torch_compile_inside_a_model_changes_nothing(engine, monkeypatch):
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", True)  # torch.compile clears it
    inner = torch.compile(lambda x: -model.k * x, backend="eager")
    model = ode(lambda k, t, x: inner(x), [1.0])
    problem = sysid.Problem(model, zeros([1.0]), engine=engine)
    for _ in range(2):
        np.testing.assert_allclose(problem.losses([[1.0], [2.0]]), np.exp([-2, -4]), rtol=1e-6)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_torchscript_with_free_parameters_is_refused():
    model = ode(lambda k, t, x: model.net(x), [1.0])
    model.net = torch.jit.script(torch.nn.Linear(1, 1))
    with pytest.raises(TypeError, match="TorchScript"):
        sysid.Problem(model, zeros([1.0]))


def test_legacy_new_is_not_frozen():
    model = ode(lambda k, t, x: x.new([-k[0] * x[0], -k[1].exp() * x[1]]), [1.0, 1.0], k=[0.5, 0.2])
    found = loss_and_gradient(sysid.Problem(model, DATA, engine="compiled"))
    np.testing.assert_allclose(np.hstack(found), np.hstack(exact(decay, [0.5, 0.2])), rtol=1e-6)


SPARSE = torch.eye(2, dtype=torch.float64).to_sparse()
UNTRACEABLE = {
    "torch.func": (lambda k, t, x: written(k, t, torch.func.grad(lambda v: v.square().sum() / 2)(x)), 1e-6),
    "sparse": (lambda k, t, x: written(k, t, SPARSE @ x), 1e-6),
    "float32 constructor": (lambda k, t, x: torch.Tensor([-k[0] * x[0], -k[1].exp() * x[1]]), 1e-4),
}


@pytest.mark.parametrize("name", UNTRACEABLE)
def test_untraceable_models_step_aside(name):
    rate, rtol = UNTRACEABLE[name]
    with pytest.warns(NotCompiledWarning):
        found = loss_and_gradient(sysid.Problem(ode(rate, [1.0, 1.0], k=[0.5, 0.2]), DATA))
    np.testing.assert_allclose(np.hstack(found), np.hstack(exact(decay, [0.5, 0.2])), rtol=rtol)


@pytest.mark.parametrize("count", [2, 50])
@pytest.mark.parametrize("cut", [lambda k: k, lambda k: k.data, lambda k: torch.cat([k[:1].detach(), k[1:]])])
def test_torch_engine_is_not_misled_by_what_autograd_cannot_see(cut, count):
    k = [1.0] + [0.01] * (count - 1)
    found = loss_and_gradient(
        sysid.Problem(ode(lambda k, t, x: -cut(k).sum() * x, [1.0], k=k), zeros([1.0]), engine="torch")
    )
    np.testing.assert_allclose(
        np.hstack(found), np.hstack(exact(lambda k: torch.exp(-2 * k.sum()), k)), rtol=1e-5
    )


@pytest.mark.parametrize("count", [1, 50])
def test_torch_engine_gives_the_gradient_of_the_model_as_it_was(count):
    box, k = [1.0], [1 / count] * count
    model = ode(lambda k, t, x: -box[0] * k.sum() * x, [1.0], k=k)
    problem = sysid.Problem(model, zeros([1.0] * 3, experiment=[0, 1, 2]), engine="torch")
    problem.closure()()
    losses = [problem.loss()]
    box[0] = 2.0
    losses.append(problem.loss())
    slopes = [torch.autograd.grad(loss, model.k)[0] for loss in losses]
    np.testing.assert_allclose(slopes, [[-6 * np.exp(-2)] * count, [-12 * np.exp(-4)] * count], rtol=1e-6)


def test_torch_engine_refuses_a_gradient_for_which_it_must_call_a_changed_model():
    box = [1.0]
    model = ode(lambda k, t, x: -box[0] * x * (t < k), [1.0], k=[0.5])
    loss = sysid.Problem(model, zeros([1.0]), engine="torch").loss()
    box[0] = 2.0
    with pytest.raises(RuntimeError, match="changed between"):
        loss.backward()


def test_torch_engine_sees_a_jump_behind_plain_numbers():
    model = ode(lambda k, t, x: x * float(t.item() < k.sum().item()), [1.0], k=[0.5])
    found = loss_and_gradient(sysid.Problem(model, zeros([1.0]), engine="torch"))[1]
    assert found == pytest.approx([2 * np.e], rel=1e-4)


def test_memory_in_an_attribute_is_refused():
    def rate(k, t, x):
        if x[0] > 2:
            model.heating = False
        return k * model.heating - 0.1 * x

    model = ode(rate, [0.0], heating=True)
    with pytest.raises(RuntimeError, match="has memory"):
        sysid.Problem(model, zeros([5.0]))
    assert model.heating


@pytest.mark.parametrize("where", ["list", "class"])
def test_unregistered_parameter_is_refused(where):
    model, lost = ode(lambda k, t, x: -x, [1.0]), sysid.Parameter(1.0)
    setattr(*((model, "rates", [lost]) if where == "list" else (type(model), "rates", lost)))
    with pytest.raises(TypeError, match="rates holds a parameter"):
        sysid.Problem(model, zeros([1.0]))


Pair = collections.namedtuple("Pair", "a b")


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    "gather", [torch.tensor, lambda ks: torch.tensor(data=list(ks)), lambda ks: torch.stack(Pair(*ks))]
)
def test_parameters_in_other_containers_are_followed(gather, engine):
    model = ode(lambda k, t, x: -gather(model.rates) * x, [1.0, 1.0])
    model.rates = torch.nn.ParameterList([sysid.Parameter(1.0), sysid.Parameter(1.0)])
    loss = sysid.Problem(model, DATA, engine=engine).losses([[1, 2, 3]])
    assert loss.item() == pytest.approx(math.exp(-4) + math.exp(-6), rel=1e-6)


@pytest.mark.parametrize("engine", ["auto", "torch"])
def test_parameter_that_cannot_be_replaced_is_refused(engine):
    model = ode(lambda k, t, x: -alias * x, [1.0])
    alias = model.k.detach()
    with pytest.raises(RuntimeError, match="cannot be varied"):
        sysid.Problem(model, zeros([1.0]), engine=engine)


def test_sequence_that_changes_in_place_is_not_stale():
    rates = collections.deque([1.0])
    problem = sysid.Problem(
        ode(lambda k, t, x: -k * torch.tensor(rates) * x, [1.0]), zeros([1.0]), engine="compiled"
    )
    problem.loss()
    rates[0] = 2.0
    assert problem.loss().item() == pytest.approx(math.exp(-4), rel=1e-6)


class Beside(sysid.ODE):
    """Many parameters, and a small one that enters through ``use``."""

    states, t0 = ("x",), 0

    def __init__(self, use, labels=None):
        super().__init__()
        self.many, self.use = sysid.Parameter([0.02] * 50), use
        self.small = sysid.Parameter(0.5, per_experiment=labels)

    def initial(self):
        return torch.ones(1)

    def forward(self, t, x):
        return -(self.many.sum() + 1e-3 * self.use(t, self.small)) * x


@pytest.mark.parametrize("use", [lambda t, c: math.exp(c - 0.5) - 0.5, lambda t, c: 1.0 * (t < c)])
def test_torch_engine_finds_a_small_slope_that_autograd_misses(use):
    found = loss_and_gradient(sysid.Problem(Beside(use), zeros([1.0]), engine="torch"))[1]
    assert found[-1] == pytest.approx(-2e-3 * np.exp(-2.001), rel=1e-2)


def test_torch_engine_keeps_equal_parameters_of_experiments_apart():
    problem = sysid.Problem(
        Beside(lambda t, c: c, [0, 1]), zeros([1.0, 2.0], experiment=[0, 1]), engine="torch"
    )
    assert loss_and_gradient(problem)[1][-2:] == pytest.approx(
        [-2e-3 * np.exp(-2.001), -4e-3 * np.exp(-4.002)], rel=1e-5
    )


def test_simulate_follows_new_labels():
    model, data = Beside(lambda t, c: c, [0, 1]), zeros([1.0], experiment=[0])
    model.small.data[1] = 1000
    assert sysid.simulate(model, data)["x"][0] == pytest.approx(np.exp(-1.0005))
    model.small.per_experiment = [1, 0]
    assert sysid.simulate(model, data)["x"][0] == pytest.approx(np.exp(-2))
