"""SciPy's ``least_squares`` on LSODA with a Numba right-hand side, as a peer."""

import warnings
from functools import partial

import numba
import numpy as np
from scipy.integrate import ODEintWarning, odeint
from scipy.optimize import least_squares


def multistart(task):
    """A call that runs a local fit from each start of a ``plain_models.Task``, for the losses."""
    slope, times = numba.njit(task.slope, error_model="numpy"), np.append(task.t0, task.t)

    def residuals(unit):
        p = task.physical(np, unit)
        x = odeint(slope, task.initial(np, p), times, (p,), rtol=task.rtol, atol=task.atol, tfirst=True)
        return np.fmax(np.fmin(task.errors(x[1:]), 1e6), -1e6).ravel()  # NaN becomes 1e6

    def fits():
        local = partial(least_squares, residuals, bounds=(0, 1), diff_step=1e-4, ftol=1e-5, max_nfev=100)
        with warnings.catch_warnings(action="ignore", category=ODEintWarning), np.errstate(all="ignore"):
            return np.array([2 * local(start).cost for start in task.starts])

    slope(task.t0, task.initial(np, task.bounds[1].copy()), task.bounds[1].copy())
    return fits
