"""The reference state-space problems, with their exact likelihoods by quadrature or Kalman's recursion."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from scipy import stats
from torch.distributions import Normal, Poisson

import torchsysid as sysid
from tests.reference_data import data_path


class Volatility(sysid.StateSpace):
    outputs = ("y",)
    beta_bounds = (0.1, 2)

    def __init__(self):
        super().__init__()
        self.phi = sysid.Parameter(bounds=(0, 0.999))
        self.sigma = sysid.Parameter(bounds=(0.01, 1))
        self.beta = sysid.Parameter(bounds=self.beta_bounds)

    def initial(self):
        return Normal(0.0, self.sigma / torch.sqrt(1 - self.phi**2))

    def transition(self, t, x):
        return Normal(self.phi * x, self.sigma)

    def observe(self, t, x):
        return Normal(0.0, self.beta * torch.exp(x / 2))


class Counts(Volatility):
    beta_bounds = (5, 50)

    def observe(self, t, x):
        return Poisson(self.beta * torch.exp(x))


class Level(sysid.StateSpace):
    """A random walk plus noise, known to have been near ``first`` one row earlier. Both are variances."""

    outputs = ("y",)

    def __init__(self, first=1120.0):
        super().__init__()
        self.first = first
        self.noise = sysid.Parameter(bounds=(100, 1e6))
        self.walk = sysid.Parameter(bounds=(10, 1e5))

    def initial(self):
        return Normal(self.first, torch.sqrt(self.noise + self.walk))

    def transition(self, t, x):
        return Normal(x, self.walk.sqrt())

    def observe(self, t, x):
        return Normal(x, self.noise.sqrt())


def by_quadrature(density, y, phi, sigma):
    """The log-likelihood of a stationary Gaussian AR(1) state, measured through ``density(y, x)``."""
    spread = sigma / np.sqrt(1 - phi**2)
    reach = min(7 * spread, 8)
    grid, step = np.linspace(-reach, reach, int(np.clip(4 * reach / min(sigma, 0.1), 100, 800)), retstep=True)
    transition = stats.norm.pdf(grid[:, None], phi * grid, sigma) * step
    mass, total = stats.norm.pdf(grid, 0, spread) * step, 0.0
    for weights in density(y[:, None], grid):
        mass = mass * weights
        total += np.log(mass.sum())
        mass = transition @ (mass / mass.sum())
    return total


def volatility_likelihood(y, phi, sigma, beta):
    return by_quadrature(lambda y, x: stats.norm.pdf(y, 0, beta * np.exp(x / 2)), y, phi, sigma)


def counts_likelihood(y, phi, sigma, beta):
    return by_quadrature(lambda y, x: stats.poisson.pmf(y, beta * np.exp(x)), y, phi, sigma)


def level_likelihood(y, noise, walk, first=1120.0):
    """Kalman's recursion. ``noise`` and ``walk`` may be arrays."""
    mean, variance, total = first, noise, 0.0
    for value in y:
        predicted = variance + walk + noise
        total = total - (np.log(2 * np.pi * predicted) + (value - mean) ** 2 / predicted) / 2
        gain = 1 - noise / predicted
        mean, variance = mean + gain * (value - mean), gain * noise
    return total


def series(y):
    return sysid.Data({"y": y}, time=None)


@dataclass(frozen=True)
class Reference:
    """``likelihood(y, *theta)`` is exact, and reaches ``maximum`` at ``optimum``, with the errors ``stderr``."""

    file: str
    model: Callable[[], sysid.StateSpace]
    likelihood: Callable[..., float]
    optimum: tuple
    maximum: float
    stderr: tuple
    skipped_rows: int = 0

    def y(self):
        return pd.read_csv(data_path(self.file)).iloc[self.skipped_rows :, 1].to_numpy(dtype=float, copy=True)

    def data(self):
        return series(self.y())

    def gap(self, model):
        """The exact log-likelihood that is lost at the model's parameters."""
        return self.maximum - self.likelihood(self.y(), *(p.item() for p in model.parameters()))


STATE_SPACE = {
    "omxs30": Reference(
        "omxs30.csv",
        Volatility,
        volatility_likelihood,
        (0.9814, 0.1113, 0.9377),
        -691.870,
        (0.01397, 0.04285, 0.1198),
    ),
    "nile": Reference(
        "nile.csv", Level, level_likelihood, (15098.5, 1469.18), -632.546, (3146, 1280), skipped_rows=1
    ),
    "earthquakes": Reference(
        "earthquakes.csv",
        Counts,
        counts_likelihood,
        (0.8779, 0.1348, 18.177),
        -352.824,
        (0.0586, 0.02657, 1.839),
    ),
}
