"""ODE models that are linear in their parameters, so that regression gives the exact answers."""

import numpy as np
import torch
from scipy import stats

import torchsysid as sysid


class Line(sysid.ODE):
    """y = start + slope * t."""

    states = ("y",)
    t0 = 0

    def __init__(self, subjects=None, unit=1.0, slopes=(-10, 10)):
        super().__init__()
        self.unit = unit
        self.start = sysid.Parameter(bounds=(-10, 10), per_experiment=subjects)
        self.slope = sysid.Parameter(bounds=(slopes[0] / unit, slopes[1] / unit))

    def initial(self):
        return self.start.reshape(1)

    def forward(self, t, x):
        return self.unit * self.slope * torch.ones(1)


def line_table(rows=12, slope=0.5, seed=0):
    t = np.arange(1.0, rows + 1)
    return {"t": t, "y": 2 + slope * t + 0.3 * np.random.default_rng(seed).standard_normal(rows)}


class Regression:
    """Ordinary least squares, from its closed form."""

    def __init__(self, design, y):
        self.estimate, (self.sse,), *_ = np.linalg.lstsq(design, y)
        self.dof = len(y) - design.shape[1]
        self.variance = self.sse / self.dof
        self.covariance = self.variance * np.linalg.inv(design.T @ design)
        self.stderr = np.sqrt(self.covariance.diagonal())
        self.quantile = stats.t.ppf(0.975, self.dof)
        self.intervals = self.estimate[:, None] + self.quantile * self.stderr[:, None] * [-1, 1]


def regression(table):
    return Regression(np.vander(table["t"], 2, increasing=True), table["y"])


def fitted_line(table=None, **options):
    return sysid.fit(Line(), sysid.Data(table or line_table()), method="local", **options)


def flat(named):
    return torch.cat([value.reshape(-1) for value in named.values()]).numpy()
