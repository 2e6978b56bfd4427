"""SPSA, with its own gains and with the textbook's."""

import math

import numpy as np
import pytest
import torch

import torchsysid as sysid
from torchsysid.optim import SPSA


def solve(function, start, steps, seed=0, **options):
    point = sysid.Parameter(start, bounds=(0, 1))
    optimizer = SPSA([point], seed=seed, **options)
    for _ in range(steps):
        optimizer.step(lambda: function(point.detach().numpy()))
    return point.detach().numpy()


@pytest.mark.parametrize("size", [1e-9, 1.0, 1e9])
def test_the_gains_need_no_tuning_to_the_size_of_the_loss(size):
    found = solve(lambda x: size * ((x - 0.3) ** 2 * [1, 2, 4]).sum(), [0.9, 0.1, 0.5], 150)
    assert found == pytest.approx(0.3, abs=1e-5)


@pytest.mark.parametrize("seed", range(4))
def test_it_resolves_the_top_of_a_steep_noisy_loss_with_failures(seed):
    noise = np.random.default_rng(seed)

    def exact(x):
        distance = ((x - [0.7, 0.2, 0.5]) ** 2 * [300, 600, 150]).sum()
        return distance + distance**2 / 20

    def noisy(x):
        return math.inf if x[1] > 0.9 else 700 + exact(x) + 0.3 * noise.normal()

    assert exact(np.array([0.1, 0.8, 0.9])) > 5000
    assert exact(solve(noisy, [0.1, 0.8, 0.9], 100, seed)) < 0.3


def test_it_leaves_a_corner_and_a_start_that_fails():
    assert solve(lambda x: (x[0] - 0.4) ** 2, [0.0], 30) == pytest.approx(0.4, abs=1e-4)
    failing = solve(lambda x: (x[0] - 0.8) ** 2 if x[0] > 0.6 else math.nan, [0.1], 60)
    assert failing == pytest.approx(0.8, abs=1e-4)


def test_fixed_gains_take_the_textbook_steps():
    point, seen = sysid.Parameter([0.6, 0.4], bounds=(0, 1)), []

    def closure():
        x = point.detach().numpy().copy()
        seen.append((x, 20 * x[0] ** 3 + 5 * x[0] * x[1]))
        return seen[-1][1]

    optimizer, x = SPSA([point], lr=0.03, gains=(0.04, 135), seed=0), np.array([0.6, 0.4])
    for k in range(5):
        optimizer.step(closure)
        (plus, high), (minus, low) = seen[2 * k :]
        assert abs(plus - x) == pytest.approx(0.04 / (1 + k) ** 0.101)
        assert plus + minus == pytest.approx(2 * x)
        x = x - 0.03 / (136 + k) ** 0.602 * (high - low) / (plus - minus)
        assert point.tolist() == pytest.approx(x)


def test_bad_gains_are_refused():
    with pytest.raises(ValueError, match=r"gains must be \(c, A\)"):
        SPSA([torch.zeros(1, requires_grad=True)], gains=0.1)
