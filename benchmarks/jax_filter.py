"""A particle filter as a hand-written JAX scan. It imports no torch, so a fresh process pays for none."""

import jax
import jax.numpy as jnp
import numpy as np

jax.config.update("jax_enable_x64", True)


def _by_search(sums, offset):
    return jnp.searchsorted(sums, jnp.arange(len(sums)) + offset)


def _by_marks(sums, offset):
    return (
        jnp.zeros(len(sums), jnp.int32)
        .at[jnp.ceil(sums - offset).astype(jnp.int32)]
        .add(1, mode="drop")
        .cumsum()
    )


#: Two ways to find the parents in systematic resampling. The benchmarks take the faster one.
RESAMPLERS = (_by_search, _by_marks)


def jax_filter(model, y, count, parents):
    """(key, parameters) -> log-likelihood, resampling systematically below half the particles."""

    def log_likelihood(key, p):
        start, move, weigh = model.in_jax(p)
        equal = jnp.full(count, -np.log(count))

        def resample(key, x, weights, _):
            chosen = parents(count * weights.cumsum(), jax.random.uniform(key))
            return x[jnp.minimum(chosen, count - 1)], equal

        def normalise(x, log_weights):
            top = log_weights.max()
            weights = jnp.exp(log_weights - top)
            total = weights.sum()
            term = top + jnp.log(total)
            return (x, weights / total, log_weights - term), term

        def step(cloud, row):
            keys, y = row
            due = (cloud[1] ** 2).sum() * count > 2
            x, log_weights = jax.lax.cond(due, resample, lambda _, x, __, kept: (x, kept), keys[0], *cloud)
            x = move(keys[1], x)
            return normalise(x, log_weights + weigh(x, y))

        keys = jax.random.split(key, (len(y), 2))
        x = start(keys[0, 0], count)
        cloud, first = normalise(x, equal + weigh(x, y[0]))
        return first + jax.lax.scan(step, cloud, (keys[1:], y[1:]))[1].sum()

    return log_likelihood
