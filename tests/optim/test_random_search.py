"""The algorithms of AdaptiveRandomSearch, on functions whose minima are known."""

import contextlib
import math

import numpy as np
import pytest
import torch
from torch import nn

import torchsysid as sysid
from torchsysid.optim import AdaptiveRandomSearch
from torchsysid.optim.fold import Fold
from torchsysid.optim.quadratic import Quadratic
from torchsysid.optim.search import Search


def seeded(seed):
    return torch.Generator().manual_seed(seed)


def uniform(*size, seed=0):
    return torch.rand(size, generator=seeded(seed), dtype=torch.float64)


def search_in_box(starts, **options):
    n = starts.shape[1]
    return Search(starts, torch.zeros(n), torch.ones(n), step=0.3, generator=seeded(1), **options)


def closure_of(function):
    def closure():
        raise AssertionError("score must be used instead")

    closure.score = lambda parameters, values: function(values)
    return closure


def rosenbrock(unit):
    x = 4.5 * unit - 2
    return (100 * (x[:, 1:] - x[:, :-1] ** 2) ** 2 + (1 - x[:, :-1]) ** 2).sum(1)


def rastrigin(unit):
    x = 10 * unit - 4
    return (x**2 + 10 - 10 * torch.cos(2 * math.pi * x)).sum(1)


def tilted_ellipsoid(unit):
    n = unit.shape[1]
    axes = torch.linalg.qr(uniform(n, n) - 0.5).Q
    return (((unit - 0.4) @ axes * torch.logspace(0, 2, n)) ** 2).sum(1)


def kinks(unit):
    return ((unit - 0.3).abs() * torch.tensor([1, 3, 10, 30])).sum(1)


def badly_scaled(unit):
    return (((unit - 0.4) * torch.logspace(0, 1, unit.shape[1])) ** 2).sum(1)


def needle_at_the_lower_bound(unit):
    """Flat, except within two decades of (2e-5, 3e-3)."""
    return ((unit.clamp(min=1e-30) / torch.tensor([2e-5, 3e-3])).log10() ** 2).sum(1).clamp(max=4)


@pytest.mark.parametrize(
    ("function", "n", "directions", "generations"),
    [
        (rosenbrock, 2, None, 50),
        (rosenbrock, 2, 6, 300),
        (tilted_ellipsoid, 6, None, 60),
        (tilted_ellipsoid, 14, None, 900),
        (badly_scaled, 100, None, 1200),
        (kinks, 4, None, 300),
        (rastrigin, 2, None, 1200),
        (needle_at_the_lower_bound, 2, None, 150),
    ],
)
def test_every_searcher_finds_the_minimum_inside_the_box(function, n, directions, generations):
    def score(points):
        assert ((points >= 0) & (points <= 1)).all()
        return function(points)

    search = search_in_box(uniform(6, n), directions=directions)
    for _ in range(generations):
        search.step(score)
    assert search.losses.max() < 1e-5
    assert search.losses.tolist() == pytest.approx(function(search.points).tolist(), abs=1e-12)


def test_without_restarts_most_searchers_stay_in_a_local_minimum():
    search = search_in_box(uniform(20, 2), restart=False)
    for _ in range(300):
        search.step(rastrigin)
    assert search.losses.median() > 0.9
    assert not search.state.restarts.any()


def test_the_model_holds_the_best_point_ever_scored_across_restarts_and_interrupts():
    point, losses = sysid.Parameter([0.9, 0.1], bounds=(0, 1)), []

    def closure():
        if len(losses) % 53 == 52:
            losses.append(math.inf)
            raise KeyboardInterrupt
        losses.append(rastrigin(point[None]).item())
        return losses[-1]

    optimizer = AdaptiveRandomSearch([point], seed=0)
    for _ in range(200):
        with contextlib.suppress(KeyboardInterrupt):
            optimizer.step(closure)
        assert rastrigin(point[None]).item() == min(losses)
    assert optimizer.run["restarts"] >= 3


def test_one_generation_makes_at_most_two_calls_whatever_the_thread_count():
    threads, ends = torch.get_num_threads(), []
    try:
        for count in (1, 2):
            torch.set_num_threads(count)
            search, calls = search_in_box(uniform(64, 5)), []
            for _ in range(10):
                search.step(lambda points, calls=calls: calls.append(1) or rosenbrock(points))
            assert len(calls) <= 20
            ends.append(search.points)
    finally:
        torch.set_num_threads(threads)
    assert torch.equal(*ends)


def test_the_memory_of_many_entries_is_linear():
    search = search_in_box(uniform(2, 3000))
    first = badly_scaled(search.points)
    for _ in range(60):
        search.step(badly_scaled)
    assert max(part.numel() for part in search.saved().values()) == 2 * 3000
    assert (search.losses < first).all()


@pytest.mark.parametrize("n", [2, 12])
def test_an_unbounded_minimum_far_away_is_reached_and_an_unused_entry_stays_moderate(n):
    point = nn.Parameter(torch.zeros(n + 1, dtype=torch.float64))
    optimizer = AdaptiveRandomSearch([point], seed=0)
    for _ in range(60 * n):
        optimizer.step(closure_of(lambda values: ((values[:, :n] - 1000) ** 2).sum(1)))
    assert (point[:n] - 1000).abs().max() < 1e-3
    assert point[n].abs() < 1e6


def test_a_network_with_spare_weights_keeps_improving():
    x = torch.linspace(-2, 2, 32, dtype=torch.float64)[:, None, None]

    def error(weights):
        inner, bias, outer = weights.chunk(3, dim=1)
        return (((x * inner + bias).tanh() * outer).sum(2) - (2 * x[:, 0]).sin()).square().mean(0)

    endless = torch.full((150,), math.inf)
    search = Search(uniform(3, 150) - 0.5, -endless, endless, step=0.3, generator=seeded(0))
    for _ in range(700):
        search.step(error)
    assert search.losses.median() < 2e-3


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("size", [1e-280, 1e-30, 1e30, 1e305])
def test_the_size_of_the_loss_does_not_matter(size):
    search = search_in_box(uniform(3, 3))
    for _ in range(100):
        search.step(lambda points: size * badly_scaled(points))
    assert (search.points - 0.4).abs().max() < 1e-4


def test_a_start_that_fails_and_a_small_region_that_works_do_not_end_the_search():
    def score(points):
        return torch.where((points - 0.8).abs().amax(1) < 0.05, ((points - 0.79) ** 2).sum(1), math.nan)

    search = search_in_box(torch.tensor([[0.1, 0.1], [0.84, 0.84]]))
    for _ in range(200):
        search.step(score)
    assert search.losses.max() < 1e-10


@pytest.mark.parametrize(("n", "batch", "steps"), [(5, 4, 400), (5, 32, 100), (16, 32, 600)])
def test_mini_batches_settle_at_the_least_squares_solution_of_all_the_data(n, batch, steps):
    generator = seeded(0)
    x = torch.randn(1000, n, generator=generator, dtype=torch.float64)
    y = x.sum(1) + 0.3 * torch.randn(1000, generator=generator, dtype=torch.float64)
    weights = nn.Parameter(torch.zeros(n, dtype=torch.float64))
    optimizer = AdaptiveRandomSearch([weights], seed=0)
    for _ in range(steps):
        rows = torch.randperm(1000, generator=generator)[:batch]
        optimizer.step(closure_of(lambda values, r=rows: ((values @ x[r].T - y[r]) ** 2).sum(1)))
    least = np.linalg.lstsq(x, y)[1].item()
    # The best fit to one batch would be too high by more than n / batch.
    assert ((x @ weights - y) ** 2).sum() / least - 1 < 0.1 * n / batch

    for _ in range(20 * n):
        loss = optimizer.step(closure_of(lambda values: ((values @ x.T - y) ** 2).sum(1)))
    assert loss.item() == pytest.approx(least, rel=1e-6)


def test_the_classic_option_takes_the_published_steps():
    """Every evaluation is checked against the rules, written out here in physical units."""
    point, seen = sysid.Parameter([3.0, -2.0], bounds=(-50, 50)), []

    def function(x):
        return (x[0] - 1) ** 2 + 5 * (x[1] - 2) ** 2

    def closure():
        seen.append(point.detach().numpy().copy())
        return function(seen[-1])

    optimizer = AdaptiveRandomSearch([point], lr=0.01, classic=True, min_lr=1e-6, seed=0)
    x, t, failures, outcomes = np.array([3.0, -2.0]), 1.0, 0, set()
    while t >= 1e-4:
        seen.clear()
        optimizer.step(closure)
        y = seen[1]
        assert seen[0] == pytest.approx(x)
        assert np.linalg.norm(y - x) == pytest.approx(t)
        z = x + 1.618 * (y - x)
        outcome = bool(function(y) < function(x)), bool(function(z) < function(x))
        outcomes.add(outcome)
        assert len(seen) == 2 + outcome[0]
        if outcome[0]:
            assert seen[2] == pytest.approx(z)
        if all(outcome):
            x, t, failures = z, t * 1.618, 0
        elif (failures := failures + 1) == 6:
            t, failures = t * 0.618, 0
        assert point.tolist() == pytest.approx(x)
    assert outcomes == {(True, True), (True, False), (False, False)}
    assert x == pytest.approx([1, 2], abs=1e-3)

    seen.clear()
    optimizer.step(closure)  # converged, but Lightning needs its closure called
    assert len(seen) == 1


def test_options_that_would_be_ignored_are_refused():
    for options in ({"patience": 5}, {"classic": True, "directions": 8}, {"directions": 1}):
        with pytest.raises(ValueError, match=r"classic|at least 2"):
            AdaptiveRandomSearch([sysid.Parameter(1.0)], **options)


def test_the_fold_is_smooth_stays_inside_and_has_an_inverse():
    fold = Fold(np.array([0, 0, -np.inf, -np.inf]), np.array([1, np.inf, 1, np.inf]))
    free = np.linspace(-5, 5, 100_001)[:, None].repeat(4, axis=1)
    with np.errstate(invalid="ignore"):
        unit = fold(free)
        assert fold(fold.inverse(unit)) == pytest.approx(unit, abs=1e-12)
    assert ((unit >= fold.lower) & (unit <= fold.upper)).all()
    assert np.abs(np.diff(unit, 2, axis=0)).max() < 1e-6  # a kink would give 1e-4


def test_a_quadratic_is_recovered_although_some_points_failed():
    z = np.random.default_rng(0).normal(size=(1, 20, 3))
    hessian, gradient = np.array([[4.0, 1, 0], [1, 3, -1], [0, -1, 2]]), np.array([1.0, -2, 0.5])
    losses = z @ gradient + np.einsum("spi,ij,spj->sp", z, hessian, z) / 2
    losses[0, :3] = np.inf
    quadratic = Quadratic.through(z, losses - losses.min(), np.array([5.0]))
    assert quadratic.hessian[0] == pytest.approx(hessian, abs=1e-4)
    assert quadratic.proposals()[0][0, -1] == pytest.approx(-np.linalg.solve(hessian, gradient), abs=1e-4)
