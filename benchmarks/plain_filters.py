"""The filter benchmarks' models: for torchsysid, as a hand-written JAX scan, and for ``particles``."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax.scipy.stats import norm
from torch.distributions import Normal

import torchsysid as sysid

jax.config.update("jax_enable_x64", True)

#: Position and velocity in a plane. The positions are measured.
MOTION = np.eye(4) + np.eye(4, k=2) - 0.05 * np.diag([0, 0, 1, 1])
SHAKE = np.array([0.5, 0.5, 1.0, 1.0])


class Volatility(sysid.StateSpace):
    outputs = ("y",)

    def __init__(self):
        super().__init__()
        self.phi = sysid.Parameter(0.98, bounds=(0, 0.999))
        self.sigma = sysid.Parameter(0.11, bounds=(0.01, 1))
        self.beta = sysid.Parameter(0.93, bounds=(0.1, 2))

    def initial(self):
        return Normal(0, self.sigma / (1 - self.phi**2).sqrt())

    def transition(self, t, x):
        return Normal(self.phi * x, self.sigma)

    def observe(self, t, x):
        return Normal(0, self.beta * (x / 2).exp())

    @staticmethod
    def in_jax(p):
        phi, sigma, beta = p
        return (
            lambda key, n: sigma / jnp.sqrt(1 - phi**2) * jax.random.normal(key, (n,)),
            lambda key, x: phi * x + sigma * jax.random.normal(key, x.shape),
            lambda x, y: norm.logpdf(y[0], 0, beta * jnp.exp(x / 2)),
        )

    @staticmethod
    def density_in_jax(p, x, new):
        return norm.logpdf(new, p[0] * x, p[1])

    @staticmethod
    def in_particles(p):
        from particles.state_space_models import StochVol

        return StochVol(mu=2 * np.log(p[2]), rho=p[0], sigma=p[1])


class Cascade(sysid.StateSpace):
    """Ten noisy compartments, each filled by the one before. The last is measured."""

    outputs = ("y",)

    def __init__(self):
        super().__init__()
        self.keep = sysid.Parameter(0.7, bounds=(0, 1))
        self.shake = sysid.Parameter(0.3, bounds=(0.01, 1))

    def initial(self):
        return Normal(torch.zeros(10), 1)

    def transition(self, t, x):
        return Normal(self.keep * x + 0.25 * x.roll(1).tanh(), self.shake)

    def observe(self, t, x):
        return Normal(x[-1], 0.5)

    @staticmethod
    def in_jax(p):
        return (
            lambda key, n: jax.random.normal(key, (n, 10)),
            lambda key, x: (
                p[0] * x + 0.25 * jnp.tanh(jnp.roll(x, 1, 1)) + p[1] * jax.random.normal(key, x.shape)
            ),
            lambda x, y: norm.logpdf(y[0], x[:, -1], 0.5),
        )

    @staticmethod
    def density_in_jax(p, x, new):
        return norm.logpdf(new, p[0] * x + 0.25 * jnp.tanh(jnp.roll(x, 1, -1)), p[1]).sum(-1)

    @staticmethod
    def in_particles(p):
        from particles import distributions, state_space_models

        class InParticles(state_space_models.StateSpaceModel):
            def PX0(self):
                return distributions.MvNormal(loc=np.zeros(10))

            def PX(self, t, xp):
                mean = p[0] * xp + 0.25 * np.tanh(np.roll(xp, 1, 1))
                return distributions.MvNormal(loc=mean, scale=p[1], cov=np.eye(10))

            def PY(self, t, xp, x):
                return distributions.Normal(x[:, -1], 0.5)

        return InParticles()


class Tracking(sysid.StateSpace):
    outputs = ("east", "north")

    def __init__(self):
        super().__init__()
        self.shake = sysid.Parameter(0.2, bounds=(0.01, 1))
        self.noise = sysid.Parameter(1.0, bounds=(0.1, 5))
        self.register_buffer("motion", torch.tensor(MOTION))
        self.register_buffer("pattern", torch.tensor(SHAKE))

    def initial(self):
        return Normal(torch.zeros(4), 1)

    def transition(self, t, x):
        return Normal(self.motion @ x, self.shake * self.pattern)

    def observe(self, t, x):
        return Normal(x[:2], self.noise)

    @staticmethod
    def in_jax(p):
        return (
            lambda key, n: jax.random.normal(key, (n, 4)),
            lambda key, x: x @ MOTION.T + p[0] * SHAKE * jax.random.normal(key, x.shape),
            lambda x, y: norm.logpdf(y, x[:, :2], p[1]).sum(1),
        )

    @staticmethod
    def in_particles(p):
        from particles.kalman import MVLinearGauss

        noises = {"covX": np.diag((p[0] * SHAKE) ** 2), "covY": p[1] ** 2 * np.eye(2), "cov0": np.eye(4)}
        return MVLinearGauss(F=MOTION, G=np.eye(2, 4), **noises)


def measurements(model, rows):
    """Simulated data, also as an array ``[rows, outputs]``."""
    frame = sysid.simulate(model, np.arange(rows), seed=0)
    return sysid.Data(frame), frame[list(model.outputs)].to_numpy()
