"""Members become lanes only where that equals the call on the whole batch."""

import pytest
import torch
import torchdiffeq
from torch import nn

import torchsysid as sysid
from tests.odeint.comparing import (
    assert_close,
    assert_like_torchdiffeq,
    compiled,
    members,
    noise,
    tensor,
    times,
)

B = 11
K, W = noise(3, seed=1, grad=True), (noise(3, 3, seed=2) - 1.2).requires_grad_()
EACH, TABLE = noise(B, seed=3, grad=True), noise(4, 3, seed=4, grad=True)
SQUARE, MATRICES = (noise(B, 3, seed=5) - 1).requires_grad_(), noise(B, 3, 3, seed=6, grad=True)
COVARIATES, GROUP = noise(B, 2, seed=7), torch.arange(B) % 4
INPUTS = [K, W, EACH, TABLE, SQUARE, MATRICES]


def written(t, y):
    dy = torch.zeros_like(y)
    dy[:, 0] = -K[0] * y[:, 1]
    dy[:, [1, 2]] = y[:, :2] - EACH[:, None] * y[:, 1:]
    dy[dy > 50] = 50.0
    return dy


APART = {
    "matrix": lambda t, y: torch.tanh(y @ W) - K * y,
    "own parameter": lambda t, y: (y @ W) * EACH.exp()[:, None],
    "own covariates": lambda t, y: torch.cat([y[:, :1], COVARIATES], 1) @ W - y,
    "group's parameters": lambda t, y: -TABLE[GROUP] * y.roll(1, 1),
    "own matrices": lambda t, y: -torch.einsum("bij,bj->bi", MATRICES, y),
    "time column": lambda t, y: torch.cat([y[:, 1:], t.expand(B, 1).sin()], 1) @ W,
    "ones": lambda t, y: torch.cat([y[:, 1:], t * torch.ones_like(y[:, :1])], 1) @ W,
    "as wide as the batch": lambda t, y: torch.tanh(nn.functional.linear(y, SQUARE, EACH.exp())) @ SQUARE,
    "reductions": lambda t, y: y.softmax(1) * K - y.norm(dim=1, keepdim=True) * y.cumsum(1) / y.shape[0],
    "layer norm": lambda t, y: nn.functional.layer_norm(y, (3,), K) - y,
    "cross": lambda t, y: torch.linalg.cross(y, K * y),
    "solve": lambda t, y: -torch.linalg.solve(MATRICES + 3 * torch.eye(3), y),
    "transposed": lambda t, y: (W @ y.T).T,
    "writes": written,
    "branch in time": lambda t, y: y @ W if t < 99 else -y,
    "constant": lambda t, y: SQUARE,
    "loop": lambda t, y: torch.stack([W @ row for row in y]),
}
COUPLED = {
    "mean": lambda t, y: K * (y.mean(0) - y),
    "roll": lambda t, y: y.roll(1, 0) @ W,
    "flip": lambda t, y: y.flip(0).flip(1) * K,
    "leader": lambda t, y: (y[0] - y) @ W,
    "graph": lambda t, y: -(SQUARE @ SQUARE.T) @ y @ W.T @ W,
    "norm": lambda t, y: -K * y / y.norm(),
    "softmax": lambda t, y: y.softmax(0) @ W,
    "one differs": lambda t, y: torch.cat([y[:-1] @ W, y[-1:].sin() @ W]),
    "the last two meet": lambda t, y: y[[*range(B - 1), B - 2]] @ W,
    "reshape": lambda t, y: (W @ y.reshape(3, B)).reshape(B, 3),
    "branch on one": lambda t, y: y @ W if y[3, 0] < 1e3 else -y,
}


@pytest.mark.parametrize("name", APART)
def test_independent_members_get_a_lane_each(name):
    y0 = noise(B, 3, grad=True)
    assert_like_torchdiffeq(APART[name], y0, times(1.0), [y0, *INPUTS])
    assert members(APART[name], y0) >= B


@pytest.mark.parametrize("name", COUPLED)
def test_coupled_members_are_solved_as_one_system(name):
    y0 = noise(B, 3, grad=True)
    assert_like_torchdiffeq(COUPLED[name], y0, times(1.0), [y0, *INPUTS])
    assert members(COUPLED[name], y0) == (3 if name == "mean" else 1)  # its columns are independent


@pytest.mark.parametrize(
    ("func", "shapes", "count"),
    [
        (lambda t, y: torch.stack([y[1], -EACH * y[0].sin()]), [(2, B)], B),
        (lambda t, y: (y**3) @ W, [(5, 1, 3)], 5),
        (lambda t, y: EACH[:, None] * (y @ W), [(2, B, 3)], 2 * B),
        (lambda t, y: y * (1 - y / EACH), [(B,)], B),
        (lambda t, y: (y[0] @ W * y[1][:, None], -EACH * y[0].sum(1)), [(B, 3), (B,)], B),
    ],
)
def test_the_batch_may_lie_along_other_axes(func, shapes, count):
    parts = tuple(noise(*shape, grad=True) for shape in shapes)
    y0, t = parts if len(parts) > 1 else parts[0], times(0.5).requires_grad_()
    assert_like_torchdiffeq(func, y0, t, [*parts, t, *INPUTS])
    assert members(func, y0) == count


def test_values_that_happen_to_be_equal_are_not_taken_as_shared():
    rates, t = torch.ones(B, 1, dtype=torch.float64), times()
    for _ in range(2):
        with compiled():
            ours = sysid.odeint(lambda t, y: -rates * y, noise(B, 1), t)
        assert_close(ours, noise(B, 1) * torch.exp(-rates * t[:, None, None]), [])
        rates[-1] = 3.0


def test_a_member_at_rest_has_a_right_gradient():
    k, y0 = tensor(9.0), tensor([[0.0, 0.0], [1e-17, 0.0], [1.0, 0.0]])
    pendulum = lambda t, y: torch.stack([y[:, 1], -k * y[:, 0].sin()], 1)  # noqa: E731
    assert_like_torchdiffeq(pendulum, y0, times(6.0), [k, y0])


def test_a_thousand_members_are_each_within_tolerance():
    w, t = (10 * noise(1000) ** 4).requires_grad_(), times(4.0)
    y0 = tensor([[1.0, 0.0]]).expand(1000, 2)
    with compiled():
        ours = sysid.odeint(lambda t, y: w[:, None] * torch.stack([-y[:, 1], y[:, 0]], 1), y0, t)
    assert_close(ours, torch.stack([torch.cos(w * t[:, None]), torch.sin(w * t[:, None])], 2), [w])


@pytest.mark.filterwarnings("error")
def test_a_large_coupled_batch_goes_to_torchdiffeq_quietly():
    func, y0 = lambda t, y: y.mean(0) - y.sin(), noise(5000, 3)
    assert torch.equal(sysid.odeint(func, y0, times()), torchdiffeq.odeint(func, y0, times()))
