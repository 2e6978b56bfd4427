"""State-space calls on small and large inputs.

Ours is always the whole public call, which checks the model for changes. JAX is a hand-written function that
has been compiled, except in the row for a new model.
"""

from __future__ import annotations

import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch.distributions import Normal

import torchsysid as sysid
from benchmarks.harness import Row, side_by_side, timed
from benchmarks.jax_filter import RESAMPLERS, jax_filter, jax_smoother, summarised
from benchmarks.particle_filter import with_particles
from benchmarks.plain_filters import Cascade, Volatility, measurements
from torchsysid.estimation.posterior.sampler import diagnose
from torchsysid.filtering.smoother import TRIES

KEY, JAX = jax.random.key(0), "JAX lax.scan"
MARKS = RESAMPLERS[1]


def values_of(model):
    return np.array([parameter.item() for parameter in model.parameters()])


def rows_for(work, ours, peers, note=""):
    seconds, *theirs = side_by_side(ours, *peers.values(), seconds=0.6)
    return [Row(work, peer, seconds, time, 2, note) for peer, time in zip(peers, theirs, strict=True)]


def simulation(rows):
    model, times = Volatility(), np.arange(rows)

    @jax.jit
    def in_jax(key, p):
        shocks, errors = jax.random.normal(key, (2, rows))
        first = p[1] * shocks[0] / jnp.sqrt(1 - p[0] ** 2)
        x = jax.lax.scan(lambda x, shock: (p[0] * x + p[1] * shock, x), first, jnp.roll(shocks, -1))[1]
        return jnp.stack([x, p[2] * jnp.exp(x / 2) * errors])

    p = values_of(model)
    peers = {JAX: lambda: np.asarray(in_jax(KEY, p))}
    if rows <= 1000:
        peers["particles"] = partial(model.in_particles(p).simulate, rows)
    return rows_for(f"`simulate`, {rows:,} rows", partial(sysid.simulate, model, times), peers)


def tiny_filter():
    model = Volatility()
    (data, y), p = measurements(model, 10), values_of(model)
    compiled = jax.jit(jax_filter(model, y, 100, MARKS))
    peers = {JAX: lambda: float(compiled(KEY, p)), "particles": partial(with_particles, model, p, y, 100)}
    work, powers = "`particle_filter`, 10 rows, 100 particles", itertools.count(2)

    def of_a_new_model():
        changed, power = Volatility(), next(powers)
        changed.observe = lambda t, x: Normal(sum(x**k for k in range(power)) * 1e-9, (x / 2).exp())
        return sysid.particle_filter(changed, data, particles=100)

    compiling = {JAX: lambda: float(jax.jit(jax_filter(model, y, 100, MARKS))(KEY, p))}
    return [
        *rows_for(work, partial(sysid.particle_filter, model, data, particles=100), peers),
        *rows_for(f"{work}, a new model", of_a_new_model, compiling, "both sides compile"),
    ]


def many_experiments(experiments=1000, rows=20, count=200):
    model = Volatility()
    table = {
        "experiment": np.repeat(np.arange(experiments), rows),
        "t": np.tile(np.arange(rows), experiments),
    }
    frame, p = sysid.simulate(model, sysid.Data(table), seed=0), values_of(model)
    data, y = sysid.Data(frame), frame["y"].to_numpy().reshape(experiments, rows, 1)

    @jax.jit
    def in_jax(key, p):  # under vmap every row would resample
        each = jax.random.split(key, experiments), y
        return jax.lax.map(lambda one: jax_filter(model, one[1], count, MARKS)(one[0], p), each).sum()

    def ours():
        return sysid.particle_filter(model, data, particles=count, seed=0).log_likelihood.item()

    work = f"`particle_filter`, {experiments:,} experiments of {rows} rows, {count} particles"
    note = f"log-likelihood {ours():.0f} against {float(in_jax(KEY, p)):.0f}"
    return rows_for(work, ours, {JAX: lambda: float(in_jax(KEY, p))}, note)


def smoothing(model, states, rows, count):
    (data, y), p = measurements(model, rows), values_of(model)

    def ours():
        return sysid.particle_filter(model, data, particles=count, seed=0).smooth().mean.numpy()

    def in_particles():
        import particles
        from particles.state_space_models import Bootstrap

        smc = particles.SMC(fk=Bootstrap(ssm=model.in_particles(p), data=y), N=count, store_history=True)
        smc.run()
        return summarised(np.array(smc.hist.backward_sampling_mcmc(count, nsteps=TRIES)))

    peers = {JAX: partial(jax_smoother(model, y, count, TRIES), KEY, p), "particles": in_particles}
    note = f"our means differ from JAX's by {np.std(ours() - peers[JAX]()[0]):.2g} (root mean square)"
    return rows_for(f"filter and `smooth`, {states}, {rows} rows, {count:,} particles", ours, peers, note)


def posterior(rows=100, count=100, steps=1500):
    """Random-walk particle Metropolis-Hastings in JAX is given our posterior's shape, and needs no warm-up."""
    model = Volatility()
    data, y = measurements(model, rows)
    sample = partial(
        sysid.sample_posterior, model, data, particles=count, refit=False, progress=False, seed=0
    )
    sysid.sample_posterior(model, data, particles=count, refit=False, draws=200, seed=0)  # imports ArviZ
    seconds, result = timed(sample)
    lower, upper = sysid.Problem(model, data).bounds.numpy()
    logits = torch.logit((result.values - torch.tensor(lower)) / torch.tensor(upper - lower)).numpy()
    root = np.linalg.cholesky(np.cov(logits.reshape(-1, 3).T)) * 2.38 / 3**0.5
    likelihood = jax_filter(model, y, result.particles, MARKS)

    def density(key, z):
        jacobian = (jax.nn.log_sigmoid(z) + jax.nn.log_sigmoid(-z)).sum()
        return likelihood(key, lower + (upper - lower) * jax.nn.sigmoid(z)) + jacobian

    def step(state, keys):
        trial = state[0] + root @ jax.random.normal(keys[0], (3,))
        height = density(keys[1], trial)
        accepted = jnp.log(jax.random.uniform(keys[2])) < height - state[1]
        state = jax.tree.map(partial(jnp.where, accepted), (trial, height), state)
        return state, state[0]

    def chain(key, z):
        return jax.lax.scan(step, (z, density(key, z)), jax.random.split(key, (steps, 3)))[1]

    compiled = jax.jit(chain).lower(KEY, logits[0, -1]).compile()
    starts = zip(jax.random.split(KEY, len(logits)), logits[:, -1], strict=True)
    theirs, draws = timed(lambda: np.array([compiled(*start) for start in starts]))
    sizes = [diagnose(torch.tensor(points))[1].min().item() for points in (logits, draws)]
    work = f"`sample_posterior`, {rows} rows, {count} particles: 100 effective draws"
    note = "from runs of {:,.0f} and {:,.0f} effective draws; only ours includes a warm-up".format(*sizes)
    return [Row(work, JAX, 100 * seconds / sizes[0], 100 * theirs / sizes[1], 2, note)]


def run() -> list[Row]:
    return [
        *simulation(100),
        *simulation(1_000_000),
        *tiny_filter(),
        *many_experiments(),
        *smoothing(Volatility(), "1 state", 500, 1000),
        *smoothing(Cascade(), "10 states", 50, 2000),
        *posterior(),
    ]
