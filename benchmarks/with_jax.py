"""diffrax and optimistix as peers, in float64. It imports no torch, so a fresh process pays for none."""

import diffrax
import jax
import jax.numpy as jnp
import numpy as np

jax.config.update("jax_enable_x64", True)


def solve(slope, solver, start, t0, times, p, rtol, atol):
    """The states at ``times``, infinite from where the solver failed. ``slope(t, x, p)`` returns a list."""
    return diffrax.diffeqsolve(
        diffrax.ODETerm(lambda t, x, p: jnp.stack(slope(t, x, p))),
        solver,
        t0,
        times[-1],
        None,
        start,
        p,
        saveat=diffrax.SaveAt(ts=times),
        stepsize_controller=diffrax.PIDController(rtol, atol),
        adjoint=diffrax.ForwardMode(),
        max_steps=1024,
        throw=False,
    ).ys


def multistart(task):
    """A call that runs Levenberg-Marquardt from each start of a ``plain_models.Task``, for the losses."""
    import optimistix

    def residuals(free, _):
        p = task.physical(jnp, jax.nn.sigmoid(free))  # optimistix takes no bounds
        x = solve(task.slope, diffrax.Tsit5(), task.initial(jnp, p), task.t0, task.t, p, task.rtol, task.atol)
        return jnp.nan_to_num(task.errors(x), nan=1e6, posinf=1e6, neginf=1e6).ravel()

    def local(unit):
        solver, free = optimistix.LevenbergMarquardt(1e-5, 1e-8), jax.scipy.special.logit(unit)
        best = optimistix.least_squares(residuals, solver, free, max_steps=100, throw=False).value
        return (residuals(best, None) ** 2).sum()

    # Under vmap every start would take as long as the slowest, so a compiled loop is faster on a CPU.
    compiled = jax.jit(lambda starts: jax.lax.map(local, starts)).lower(task.starts).compile()
    return lambda: np.asarray(compiled(task.starts))
