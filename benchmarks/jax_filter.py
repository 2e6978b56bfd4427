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


def jax_filter(model, y, count, parents, history=False):
    """(key, parameters) -> log-likelihood, resampling systematically below half the particles.

    With ``history`` it gives each row's particles, weights and parents instead.
    """

    def log_likelihood(key, p):
        start, move, weigh = model.in_jax(p)
        equal = jnp.full(count, -np.log(count))

        def resample(key, x, weights, _):
            chosen = parents(count * weights.cumsum(), jax.random.uniform(key))
            chosen = jnp.minimum(chosen, count - 1).astype(int)
            return x[chosen], equal, chosen if history else None

        def keep(key, x, weights, log_weights):
            return x, log_weights, jnp.arange(count) if history else None

        def normalise(x, log_weights):
            top = log_weights.max()
            weights = jnp.exp(log_weights - top)
            total = weights.sum()
            term = top + jnp.log(total)
            return (x, weights / total, log_weights - term), term

        def step(cloud, row):
            keys, y = row
            due = (cloud[1] ** 2).sum() * count > 2
            x, log_weights, chosen = jax.lax.cond(due, resample, keep, keys[0], *cloud)
            x = move(keys[1], x)
            cloud, term = normalise(x, log_weights + weigh(x, y))
            return cloud, (*cloud[:2], chosen) if history else term

        keys = jax.random.split(key, (len(y), 2))
        x = start(keys[0, 0], count)
        cloud, first = normalise(x, equal + weigh(x, y[0]))
        later = jax.lax.scan(step, cloud, (keys[1:], y[1:]))[1]
        if history:
            pairs = zip((*cloud[:2], jnp.arange(count)), later, strict=True)
            return [jnp.concatenate([head[None], rest]) for head, rest in pairs]
        return first + later.sum()

    return log_likelihood


def jax_smoother(model, y, count, tries):
    """(key, parameters) -> means, deviations and 95% bands, by Metropolis steps backwards, as ours does it."""
    forwards = jax_filter(model, y, count, _by_marks, history=True)

    def smoothed(key, p):
        keys = jax.random.split(key, len(y) + 1)
        x, weights, parents = forwards(keys[-1], p)
        draws = jax.vmap(lambda w: jnp.minimum(_by_marks(count * w.cumsum(), 0.5), count - 1))(weights)

        def step(paths, row):
            key, before, after, pool, ancestors = row
            levels = jax.random.uniform(key, (2, tries, count))
            options = jnp.vstack([ancestors[paths], pool[(levels[0] * count).astype(int)]])
            scores = model.density_in_jax(p, before[options], after[paths])
            chosen, score = options[0], scores[0]
            for option, other, level in zip(options[1:], scores[1:], levels[1], strict=True):
                better = jnp.log(level) < other - score
                chosen, score = jnp.where(better, option, chosen), jnp.where(better, other, score)
            return chosen, before[chosen]

        rows = keys[:-2], x[:-1], x[1:], draws[:-1], parents[1:]
        earlier = jax.lax.scan(step, draws[-1].astype(int), rows, reverse=True)[1]
        return jnp.concatenate([earlier, x[-1, draws[-1]][None]])

    compiled = jax.jit(smoothed)
    return lambda key, p: summarised(np.asarray(compiled(key, p)))


def summarised(paths):
    """The means, deviations and 95% bands of ``[rows, paths, ...]``. NumPy sorts much faster than XLA."""
    outside = int(0.025 * paths.shape[1])
    return paths.mean(1), paths.std(1), np.sort(paths, axis=1)[:, [outside, -1 - outside]]
