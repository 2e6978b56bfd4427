"""vmap_closure, against copies of the module scored one at a time."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from torchsysid.optim import AdaptiveRandomSearch, vmap_closure

X = torch.linspace(-1, 1, 24).reshape(12, 2) ** torch.tensor([1, 2])
Y = X @ torch.tensor([[2.0], [-1.0]]) + 0.5


def check_scores(module, loss, **options):
    parameters = list(module.parameters())
    before = parameters_to_vector(parameters)
    values = torch.randn(5, len(before), generator=torch.Generator().manual_seed(0))
    expected = []
    for row in values:
        twin = copy.deepcopy(module)
        vector_to_parameters(row, twin.parameters())
        expected.append(loss(twin, list(twin.parameters())).item())
    closure = vmap_closure(module, lambda: loss(module, parameters), **options)
    assert closure.score(parameters, values.double()).tolist() == pytest.approx(expected, rel=1e-5)
    assert torch.equal(parameters_to_vector(parameters), before)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("chunk_size", "calls"), [(None, 1), (2, 3)])
def test_one_call_scores_all_even_through_parameters_held_outside_the_module(chunk_size, calls):
    module, seen = nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 1)), []

    def loss(net, parameters):
        seen.append(net is module)
        return mse_loss(net(X), Y) + torch.cat([p.flatten() for p in parameters]).square().sum()

    check_scores(module, loss, chunk_size=chunk_size)
    assert sum(seen) == calls


@pytest.mark.parametrize(
    ("module", "loss"),
    [
        (nn.Linear(2, 1), lambda net, _: net(X).sum() if net.bias > 0 else net(X).prod()),
        (nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)), lambda net, _: net(X)[0].sum()),
    ],
)
def test_what_vmap_refuses_is_scored_one_by_one(module, loss):
    with pytest.warns(UserWarning, match="one by one"):
        check_scores(module, loss)


@pytest.mark.filterwarnings("error")
def test_a_fault_of_the_loss_is_raised_as_it_is():
    module = nn.Linear(3, 1)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        AdaptiveRandomSearch(module.parameters()).step(vmap_closure(module, lambda: module(X).sum()))


@pytest.mark.parametrize("kind", [AdaptiveRandomSearch, torch.optim.LBFGS])
def test_the_same_closure_serves_gradient_methods_and_the_search(kind):
    module = nn.Linear(2, 1)
    optimizer = kind(module.parameters())
    for _ in range(25):
        optimizer.step(vmap_closure(module, lambda: mse_loss(module(X), Y)))
    assert parameters_to_vector(module.parameters()).tolist() == pytest.approx([2, -1, 0.5], abs=1e-3)
