"""optim.bounded, against the same optimizers run on unit coordinates by hand."""

import copy
import io
import math
import pickle
import warnings

import pytest
import torch
from torch import nn
from torch.optim import LBFGS, SGD, Adagrad, Adam, Adamax, AdamW, NAdam, RMSprop

import torchsysid as sysid
from torchsysid.optim import bounded


class Rates(nn.Module):
    """Its minimum is at rate = 1e-3, offset = 3 and level = 70. The bounds hold offset at 2."""

    def __init__(self):
        super().__init__()
        self.rate = sysid.Parameter(0.1, bounds=(1e-6, 1))
        self.offset = sysid.Parameter(0.0, bounds=(-2, 2))
        self.level = sysid.Parameter(50.0, bounds=(0, None))

    def forward(self):
        assert 1e-6 <= self.rate <= 1
        assert -2 <= self.offset <= 2
        return loss_at(self.rate, self.offset, self.level)

    def values(self):
        return [p.item() for p in self.parameters()]


def loss_at(rate, offset, level):
    return (rate / 1e-3).log() ** 2 / 20 + (offset - 3) ** 2 + (level / 70 - 1 + (offset - 2) / 9) ** 2


def train(loss, optimizer, steps, with_closure=False):
    def closure():
        optimizer.zero_grad()
        value = loss()
        value.backward()
        return value

    for _ in range(steps):
        if with_closure:
            optimizer.step(closure)
        else:
            closure()
            optimizer.step()


@pytest.mark.parametrize("with_closure", [False, True])
@pytest.mark.parametrize("kind", [SGD, Adam, RMSprop, Adagrad, Adamax, NAdam])
def test_it_takes_the_plain_optimizers_steps_in_the_unit_box(kind, with_closure):
    unit = nn.Parameter(torch.tensor([5 / 6, 0.5, 0.5], dtype=torch.float64))

    def physical():
        return 1e-6 * 1e6 ** unit[0], 4 * unit[1] - 2, 100 * unit[2]

    model = Rates()
    ours, plain = bounded(kind(model.parameters(), lr=0.02)), kind([unit], lr=0.02)
    assert isinstance(ours, kind)
    for _ in range(40):
        train(model, ours, 1, with_closure)
        train(lambda: loss_at(*physical()), plain, 1)
        unit.detach()[:2].clamp_(0, 1)
        assert model.values() == pytest.approx([v.item() for v in physical()], rel=1e-7)


def test_a_line_search_stays_inside_and_ends_on_the_bound():
    model = Rates()
    train(model, bounded(LBFGS(model.parameters(), line_search_fn="strong_wolfe")), 5, with_closure=True)
    assert model.values() == pytest.approx([1e-3, 2, 70], rel=1e-3)


def test_a_plain_tensor_is_stepped_as_before_unless_its_group_has_bounds():
    free, twin, held = (nn.Parameter(torch.tensor([0.01, -0.05])) for _ in range(3))
    ours = bounded(AdamW([{"params": [free]}, {"params": [held], "bounds": (-0.1, 0.1)}], lr=0.1))
    train(lambda: ((free - 1) ** 2).sum() + ((held - 1) ** 2).sum(), ours, 30)
    train(lambda: ((twin - 1) ** 2).sum(), AdamW([twin], lr=0.1), 30)
    assert torch.equal(free, twin)
    assert all(0.0999 < value <= 0.1 for value in held.tolist())


def test_hooks_and_later_code_see_physical_values_and_gradients():
    model, seen = Rates(), []
    optimizer = bounded(bounded(SGD(model.parameters(), lr=0.0)))
    optimizer.register_step_pre_hook(lambda *_: seen.append(model.values()))
    optimizer.register_step_post_hook(lambda *_: seen.append(model.values()))
    train(model, optimizer, 1)
    assert seen == [[0.1, 0, 50]] * 2
    assert model.rate.grad.item() == pytest.approx(math.log(100))


@pytest.mark.parametrize("scheduler_first", [False, True])
def test_a_scheduler_works_whichever_comes_first(scheduler_first):
    model = Rates()
    optimizer = Adam(model.parameters(), lr=0.1)
    if not scheduler_first:
        bounded(optimizer)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    bounded(optimizer)
    with warnings.catch_warnings(action="error"):
        train(model, optimizer, 1)
        scheduler.step()
    assert model.offset.item() == pytest.approx(0.4)
    train(model, optimizer, 1)
    assert model.offset.item() == pytest.approx(0.6, abs=0.01)


def test_a_resumed_copied_or_pickled_run_is_the_unbroken_one():
    model, resumed, file = Rates(), Rates(), io.BytesIO()
    optimizer = bounded(Adam(model.parameters(), lr=0.05))
    train(model, optimizer, 5)
    torch.save([model.state_dict(), optimizer.state_dict()], file)
    copies = [copy.deepcopy((model, optimizer)), pickle.loads(pickle.dumps((model, optimizer)))]
    train(model, optimizer, 20)

    file.seek(0)
    weights, state = torch.load(file, weights_only=True)
    resumed.load_state_dict(weights)
    other = bounded(Adam(resumed.parameters()))
    other.load_state_dict(state)
    for twin, its_optimizer in [*copies, (resumed, other)]:
        train(twin, its_optimizer, 20)
        assert twin.values() == model.values()


def test_an_exception_or_a_nan_gradient_leaves_physical_values():
    model = Rates()
    optimizer = bounded(Adam(model.parameters()))
    with pytest.raises(ZeroDivisionError):
        optimizer.step(lambda: 1 / 0)
    train(lambda: model() * math.nan, optimizer, 1)
    model.rate.grad = model.rate.grad.to_sparse()
    with pytest.raises(RuntimeError, match="sparse"):
        optimizer.step()
    assert model.values() == [0.1, 0, 50]


def test_it_wants_an_optimizer():
    with pytest.raises(TypeError, match="expected an optimizer"):
        bounded(Adam)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_a_cuda_model_takes_the_steps_of_a_cpu_one():
    models = Rates(), Rates().cuda()
    for model in models:
        train(model, bounded(Adam(model.parameters(), lr=0.05)), 20)
    assert models[0].values() == pytest.approx(models[1].values())
