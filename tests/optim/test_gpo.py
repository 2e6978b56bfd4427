"""GPO on losses whose minimum is known. The general optimizer contract is tested in test_contract.py."""

import math
import subprocess
import sys

import pytest
import torch
from botorch.exceptions import ModelFittingError
from linear_operator.utils.errors import NotPSDError

import torchsysid as sysid
from torchsysid.optim import GPO
from torchsysid.optim.gaussian_process import landscape, surrogate


def vector(*entries):
    return torch.tensor(entries, dtype=torch.float64)


def minimise(loss, parameter, budget, noise=lambda x: 0.0, **options):
    """The optimizer after ``budget`` evaluations, and the last step's loss."""
    generator = torch.Generator().manual_seed(1)

    def closure():
        x = parameter.detach()
        return loss(x) + noise(x) * torch.randn((), generator=generator, dtype=torch.float64)

    optimizer = GPO([parameter], seed=0, **options)
    while optimizer.evaluations < budget:
        last = optimizer.step(closure)
    return optimizer, last.item()


def unit(n):
    return sysid.Parameter([0.5] * n, bounds=(0, 1))


def steep(x):
    """Like a log-likelihood: hundreds of thousands at the corners, and only the last unit matters."""
    a, b, c = (x - vector(0.8, 0.3, 0.6)) * 3
    return 0.5 * ((200 * (a + b)) ** 2 + (10 * (a - b)) ** 2 + (30 * c.expm1()) ** 2)


def test_resolves_the_top_of_a_steep_noisy_loss_which_the_published_loop_cannot():
    zoomed, plain = unit(3), unit(3)
    minimise(steep, zoomed, 100, noise=lambda x: 0.3)
    published, _ = minimise(steep, plain, 100, noise=lambda x: 0.3, zoom=False, population=1, initial=20)
    assert steep(zoomed) < 0.2 < steep(plain) < steep(unit(3))
    assert published.evaluations == 100


@pytest.mark.parametrize(("n", "budget"), [(1, 40), (6, 250), (10, 500)])
def test_finds_the_minimum_of_a_rotated_noisy_bowl(n, budget):
    generator = torch.Generator().manual_seed(n)
    rotation = torch.linalg.qr(torch.randn(n, n, generator=generator, dtype=torch.float64)).Q
    centre = torch.rand(n, generator=generator, dtype=torch.float64)

    def bowl(x):
        return 0.5 * (torch.linspace(150, 15, n) * (rotation @ (x - centre))).square().sum()

    x = unit(n)
    minimise(bowl, x, budget, noise=lambda x: 0.5)
    assert bowl(x) < 0.25


def test_the_estimate_is_the_minimum_of_the_mean_and_not_the_luckiest_evaluation():
    x = unit(1)
    optimizer, loss = minimise(lambda x: 200 * (x[0] - 0.3) ** 2, x, 200, noise=lambda x: 1.0)
    assert optimizer.run["search"]["losses"].min() < -1.5
    assert abs(loss) < 0.5
    assert abs(x.item() - 0.3) < 0.015


def test_without_noise_no_step_leaves_a_worse_estimate():
    x = unit(20)
    optimizer, losses = GPO([x], seed=0), [(7 * x).sin().sum().item()]
    for _ in range(10):
        losses.append(optimizer.step(lambda: (7 * x).sin().sum()).item())
        assert losses[-1] == (7 * x).sin().sum().item() <= losses[-2]


def test_finds_a_minimum_on_a_bound_and_one_far_below_the_upper_bound():
    x = sysid.Parameter([0.05, 0.05], bounds=(0, 0.1))
    minimise(lambda x: 1e3 * x[0] + (x[1] / 2e-5 - 1).square().log1p(), x, 250)
    assert x[0] < 1e-6
    assert x[1].item() == pytest.approx(2e-5, rel=0.02)


def test_walks_far_from_the_start_without_bounds():
    x = torch.nn.Parameter(torch.zeros(2))
    minimise(lambda x: (x - vector(12, -7)).square().sum(), x, 150)
    assert x.tolist() == pytest.approx([12, -7], abs=0.01)


@pytest.mark.parametrize("failure", [math.inf, math.nan])
def test_finds_a_minimum_beside_a_region_where_the_loss_fails(failure):
    x = unit(2)
    minimise(lambda x: (x - 0.34).square().sum() + (failure if x.sum() > 0.7 else 0), x, 100)
    assert x.tolist() == pytest.approx([0.34, 0.34], abs=1e-3)


def test_the_estimate_never_enters_a_failing_region_that_the_slope_leads_into():
    x = unit(2)
    optimizer = GPO([x], seed=0)
    for _ in range(30):
        optimizer.step(lambda: (x - 0.6).square().sum() if x.sum() <= 0.7 else math.inf)
        assert x.sum() <= 0.7
    assert x.sum() > 0.68


@pytest.mark.parametrize("value", [0.0, 1e300, math.inf])
def test_a_constant_loss_does_no_harm(value):
    x = unit(2)
    _, loss = minimise(lambda x: value, x, 40)
    assert loss == pytest.approx(value, abs=0.05)
    assert ((x >= 0) & (x <= 1)).all()


@pytest.mark.parametrize("factor", [1e-100, 1e200])
def test_the_size_of_the_loss_does_not_matter(factor):
    x = unit(2)
    minimise(lambda x: factor * (x - 0.3).square().sum(), x, 60, noise=lambda x: 1e-4 * factor)
    assert x.tolist() == pytest.approx([0.3, 0.3], abs=0.01)


def test_starts_afresh_after_converging_and_keeps_the_best_result():
    x = unit(1)
    optimizer, loss = minimise(lambda x: 1 + (x[0] - 0.3) ** 2, x, 300)
    assert len(optimizer.run["search"]["losses"]) < 300
    assert (x.item(), loss) == pytest.approx((0.3, 1), abs=1e-6)


@pytest.mark.parametrize(
    ("module", "name", "error"),
    [(surrogate, "fit_gpytorch_mll_scipy", ModelFittingError), (landscape, "Surrogate", NotPSDError)],
)
def test_failed_fits_lose_no_evaluation(monkeypatch, module, name, error):
    working, calls = getattr(module, name), []

    def flaky(*args, **kwargs):
        calls.append(None)
        if 3 < len(calls) < 12:
            raise error("broken on purpose")
        return working(*args, **kwargs)

    monkeypatch.setattr(module, name, flaky)
    x = unit(3)
    optimizer, _ = minimise(steep, x, 150, noise=lambda x: 0.3)
    assert len(calls) > 12
    assert len(optimizer.run["search"]["losses"]) == optimizer.evaluations
    assert steep(x) < 0.2


def test_an_interrupted_step_goes_on_where_it_stopped():
    x, seen = unit(2), []

    def closure():
        if len(seen) == 5:
            seen.append(None)
            raise KeyboardInterrupt
        seen.append(tuple(x.tolist()))
        return (x - 0.3).square().sum()

    optimizer = GPO([x], initial=12, seed=0)
    with pytest.raises(KeyboardInterrupt):
        optimizer.step(closure)
    assert tuple(x.tolist()) == min(seen[:5], key=lambda point: math.dist(point, (0.3, 0.3)))
    optimizer.step(closure)
    assert len(set(seen)) == len(seen) == 13
    assert len(optimizer.run["search"]["losses"]) == 12


def test_debias_takes_off_half_the_variance_where_that_varies():
    def variance(x):
        return 2 + 12 * x[0]

    def biased(x):
        return 40 * (x[0] - 0.5) ** 2 + variance(x) / 2  # least at 0.425, where it is 3.8

    results = {}
    for debias in (False, True):
        x = unit(1)
        _, loss = minimise(biased, x, 200, noise=lambda x: variance(x).sqrt(), debias=debias)
        results[debias] = x.item(), loss
    assert results[True][0] - results[False][0] > 0.025
    assert abs(results[True][1]) < 1.5 < results[False][1]


def test_lr_limits_how_far_trials_lie_from_the_estimate():
    x, distances = unit(2), []
    optimizer = GPO([x], lr=0.01, seed=0)

    def closure():
        distances.append((x - before).abs().max().item())
        return x.sum()

    for _ in range(4):
        before = x.detach().clone()
        optimizer.step(closure)
    assert 0.005 < max(distances) <= 0.01 + 1e-12


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_works_with_gradients_off(mode):
    x = unit(3)
    with mode():
        minimise(steep, x, 100)
    assert steep(x) < 0.05


@pytest.mark.parametrize("options", [{"population": 0}, {"initial": -1}, {"confidence": -1.0}])
def test_bad_options_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        GPO([unit(1)], **options)


def test_leaves_the_settings_of_gpytorch_and_the_warning_filters_alone():
    script = """
import sys, warnings, gpytorch, scipy.optimize, torch, torchsysid as sysid
x = sysid.Parameter([0.5], bounds=(0, 1))
optimizer = sysid.optim.GPO([x])
def state():
    settings = gpytorch.settings
    sizes = settings.max_cholesky_size.value(), settings.max_eager_kernel_size.value()
    return sizes, settings.fast_computations.solves.on(), list(warnings.filters)
before = state()
assert "botorch" not in sys.modules
optimizer.step(lambda: x.sum())
assert "botorch" in sys.modules and state() == before
"""
    subprocess.run([sys.executable, "-c", script], check=True)
