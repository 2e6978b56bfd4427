"""Compiled values and derivatives against eager torch."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from evaluate import compiled
from torch import distributions as D
from torch import nn

from torchsysid.core.calling import Calling

MATRIX = torch.tensor(
    [[1.5, -2.0, 0.3, 0.0], [0.2, 0.9, -1.1, 2.0], [0.0, 1.0, 3.0, -0.5]], dtype=torch.float64
)


def points(count=16, n=4, seed=0):
    return 4 * torch.rand(count, n, dtype=torch.float64, generator=torch.Generator().manual_seed(seed)) - 2


def assert_matches(function, x, rtol=1e-11, eager=None):
    eager = eager or function
    values, jacobians, _ = compiled(function, x)
    expected = torch.stack([eager(row.clone()).reshape(-1).double() for row in x])
    torch.testing.assert_close(values, expected, rtol=rtol, atol=1e-13, equal_nan=True)
    for row, value, jacobian in zip(x, expected, jacobians, strict=True):
        if value.isfinite().all():
            slope = torch.autograd.functional.jacobian(
                lambda v: eager(v.clone()).reshape(-1).double() + 0 * v.sum(), row
            )
            torch.testing.assert_close(jacobian, slope, rtol=100 * rtol, atol=1e-9)


UNARY = [
    getattr(torch, name)
    for name in "abs neg exp expm1 exp2 sin cos tan sinh cosh tanh atan asinh erf erfc sigmoid relu floor ceil round "
    "trunc frac sign square reciprocal lgamma sinc deg2rad rad2deg nan_to_num".split()
] + [
    F.softplus,
    F.silu,
    F.gelu,
    F.elu,
    F.celu,
    F.selu,
    F.leaky_relu,
    F.mish,
    F.logsigmoid,
    F.hardtanh,
    F.softsign,
]
ON_UNIT_INTERVAL = [
    getattr(torch, n) for n in "sqrt rsqrt log log1p log2 log10 asin acos atanh logit".split()
]
BINARY = [
    getattr(torch, name)
    for name in "add sub mul div minimum maximum fmin fmax atan2 hypot remainder fmod logaddexp copysign".split()
]


@pytest.mark.parametrize("function", UNARY, ids=lambda f: f.__name__)
def test_unary_functions(function):
    assert_matches(function, points(8))


@pytest.mark.parametrize("function", ON_UNIT_INTERVAL, ids=lambda f: f.__name__)
def test_functions_with_a_domain(function):
    assert_matches(function, torch.cat([(points(8) + 2) / 4, points(8)]))


@pytest.mark.parametrize("function", BINARY, ids=lambda f: f.__name__)
def test_binary_functions(function):
    assert_matches(lambda x: function(x[:2], x[2:]), points(8))


def writes(x):
    out = torch.zeros(2, 3, dtype=torch.float64)
    out[0, :2] = x[:2] * x[2:]
    row = out[1]
    row += x[1:]
    out[:, 2].mul_(x[0])
    out[out < 0] = 0.25
    out[[0, 1], [1, 0]] = x[2:]
    return out


def spd(x):
    return torch.outer(x[:2], x[:2]) + torch.eye(2, dtype=torch.float64)


PROGRAMS = {
    "powers": lambda x: torch.stack(
        [x[0] ** 2, x[1] ** -3, x[2].abs() ** 1.5, x[3].abs() ** x[0], 2 ** x[1], x[0] ** 11]
    ),
    "clamps": lambda x: x.clamp(-1, 1) + x.clamp(min=0.5) + torch.clamp(x, max=x[0] + 0.1),
    "logic": lambda x: torch.where((x > 0) & ~(x > 1) | (x < -1), x, -2 * x) + (x > 0.3).double() + x.long(),
    "reductions": lambda x: torch.stack(
        [x.sum(), x.mean(), x.prod(), x.max(), x.min(), x.norm(), x.var(), x.logsumexp(0)]
    ),
    "along axes": lambda x: torch.cat(
        [(MATRIX * x).sum(0), (MATRIX * x).amax(1), x.cumsum(0), x.softmax(0), x.diff()]
    ),
    "products": lambda x: torch.cat(
        [MATRIX @ x, x[:3] @ MATRIX, (x @ x)[None], torch.einsum("ij,j,i->i", MATRIX, x, x[1:])]
    ),
    "moves": lambda x: torch.cat(
        [x.flip(0), x.roll(1), x[[2, 0, 0]], x.reshape(2, 2).T.flatten(), F.pad(x, (1, 1), value=3.0)]
    ),
    "matrices": lambda x: torch.diag(x).tril() + x.repeat(4, 1).triu(1),
    "scatter": lambda x: torch.zeros_like(x).index_add(0, torch.tensor([0, 0, 3, 1]), x * x),
    "writes": writes,
    "cross": lambda x: torch.linalg.cross(x[:3], x[1:]),
    "solve": lambda x: torch.linalg.solve(x.reshape(2, 2), x[:2] + 1) + torch.linalg.inv(spd(x))[0],
    "branches": lambda x: x * max(x[0], x[1]) if x[2] > 0 else (x.sin() if -1 < x[3] < 1 else x * 3),
    "normal": lambda x: D.Normal(x[0], x[1].exp()).log_prob(x[2:]),
    "student": lambda x: D.StudentT(2 + x[3].exp(), x[0], x[1].exp()).log_prob(x[2]),
    "counts": lambda x: (
        D.Poisson(x[0].exp()).log_prob(torch.tensor(3.0).double())
        + D.NegativeBinomial(x[1].exp(), logits=x[2]).log_prob(torch.tensor(7.0).double())
        + D.Binomial(10, logits=x[3]).log_prob(torch.tensor(4.0).double())
        + D.Bernoulli(logits=x[3]).log_prob(torch.tensor(1.0).double())
    ),
    "multivariate": lambda x: D.MultivariateNormal(x[2:], spd(x)).log_prob(x[:2]),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_programs(name):
    assert_matches(PROGRAMS[name], points())


def test_float32_network_runs_in_float64():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        net = nn.Sequential(
            nn.Linear(4, 8), nn.LayerNorm(8), nn.Tanh(), nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 2)
        )

    def eager(x):
        with Calling({}):
            return net(x)

    assert_matches(net, points(), eager=eager)
    torch.testing.assert_close(eager(points()), net.double()(points()), rtol=1e-14, atol=1e-15)


def random_expression(rng, depth):
    if depth == 0:
        index, number = rng.randrange(4), rng.uniform(-2, 2)
        return rng.choice([lambda x: x[index], lambda x: x[index] * number, lambda x: number - x[index]])
    a, b, c = (random_expression(rng, rng.randrange(depth)) for _ in range(3))
    unary = rng.choice([torch.sin, torch.cos, torch.tanh, torch.sigmoid, torch.atan, F.softplus, torch.erf])
    return rng.choice(
        [
            lambda x: unary(a(x)) + b(x),
            lambda x: a(x) * b(x),
            lambda x: a(x) / (1 + b(x) ** 2),
            lambda x: torch.exp(-(a(x) ** 2)) - torch.log(2 + torch.sin(b(x))),
            lambda x: (1 + a(x) ** 2) ** torch.tanh(b(x)),
            lambda x: torch.where(a(x) > 0.1, b(x), c(x)),
            lambda x: torch.maximum(a(x), b(x) + 0.01).clamp(-3, 3),
        ]
    )


@pytest.mark.parametrize("seed", range(30))
def test_random_expressions(seed):
    rng = random.Random(seed)
    parts = [random_expression(rng, 5) for _ in range(3)]
    assert_matches(lambda x: torch.stack([part(x) for part in parts]), points(8, seed=seed), rtol=1e-10)


@pytest.mark.parametrize("name", ["exp", "expm1", "log", "log1p", "sin", "cos", "tanh", "sigmoid", "lgamma"])
def test_vector_functions_hold_over_the_whole_range(name):
    size = torch.logspace(-320, 9 if name in ("sin", "cos") else 300, 3000, dtype=torch.float64)
    near = torch.linspace(0.01, 750, 3000, dtype=torch.float64)
    x = torch.cat([size, near, torch.tensor([0.0, 1.0, math.inf, math.nan], dtype=torch.float64)])
    x = torch.cat([x, -x])[:, None]
    function = getattr(torch, name)
    rtol, atol = (1e-13, 2e-14) if name == "lgamma" else (1e-15, 1e-307)
    if name == "lgamma":
        x = x[~(x.abs() < 1e-300) | (x == 0)][:, None]
    values = compiled(function, x, jacobian=False)[0]
    torch.testing.assert_close(values, function(x), rtol=rtol, atol=atol, equal_nan=True)


def test_power_at_its_edges():
    values = torch.tensor([0.0, 1.0, -1.0, 2.0, -2.0, 3.0, 0.5, -0.5, math.nan], dtype=torch.float64)
    x = torch.cartesian_prod(values, values)
    result = compiled(lambda v: v[0] ** v[1], x, jacobian=False)[0]
    torch.testing.assert_close(result[:, 0], x[:, 0] ** x[:, 1], rtol=1e-15, atol=0, equal_nan=True)


def test_unused_branch_leaves_the_derivative_finite():
    x = torch.tensor([[-1.0], [0.0], [4.0]], dtype=torch.float64)
    _, jacobians, _ = compiled(lambda v: torch.where(v > 0, v.sqrt() + v.log(), 0), x)
    assert jacobians.flatten().tolist() == [0, 0, 0.5]


def test_checks_of_distributions_become_a_mask():
    x = torch.tensor([[2.0], [-1.0]], dtype=torch.float64)
    values, _, valid = compiled(lambda v: D.Poisson(v).log_prob(torch.zeros(1)), x)
    assert valid.tolist() == [True, False]
    assert values[0].item() == pytest.approx(-2)
