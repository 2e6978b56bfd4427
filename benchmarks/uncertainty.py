"""Profiles and the bootstrap of lynx and hare"""

from __future__ import annotations

import lmfit
import numba
import numpy as np
from scipy import stats
from scipy.integrate import odeint
from scipy.optimize import brentq, leastsq

import torchsysid as sysid
from benchmarks import plain_models
from benchmarks.harness import Row, side_by_side, timed
from tests.problems import LynxHare

RECORDS = 1000
#: The peers' tolerances: of the solver, of a fit, and of the end of an interval.
RTOL, FTOL, XTOL = 1e-7, 1e-5, 1e-4
DATA = sysid.datasets.lynx_hare()
Y = np.column_stack([DATA.column("hare"), DATA.column("lynx")])
slope = numba.njit(plain_models.lynx_hare)


def solution(p):
    return odeint(slope, p[4:], DATA.times, (p,), rtol=RTOL, atol=RTOL, tfirst=True)


def refit(residuals, start):
    """MINPACK's Levenberg-Marquardt, SciPy's quickest. No bound is near."""
    end, _, report, *_ = leastsq(residuals, start, ftol=FTOL, epsfcn=RTOL**1.5, full_output=True)
    return end, report["fvec"] @ report["fvec"]


def scipy_profiles(estimate, stderr, sse):
    """Brent's method on the root of the rise, which is nearly straight. Each fit starts from the last."""
    dof, ends = Y.size - len(estimate), []
    quantile = stats.t.ppf(0.975, dof)
    for k in range(len(estimate)):
        for sign in (-1, 1):
            others = np.delete(estimate, k)

            def excess(value, k=k):
                nonlocal others
                if value == estimate[k]:
                    return -quantile
                others, loss = refit(lambda p: (solution(np.insert(p, k, value)) - Y).ravel(), others)
                return np.sqrt(max(loss - sse, 0) * dof / sse) - quantile

            ends.append(brentq(excess, estimate[k], estimate[k] + 3 * sign * stderr[k], rtol=XTOL))
    return np.reshape(ends, (-1, 2))


def lmfit_profiles(estimate):
    parameters = lmfit.create_params(**{f"p{k}": value for k, value in enumerate(estimate)})
    minimizer = lmfit.Minimizer(lambda p: (solution(np.array(p)) - Y).ravel(), parameters)
    fit = minimizer.leastsq(ftol=FTOL, epsfcn=RTOL**1.5)

    def profiles():
        found = lmfit.conf_interval(minimizer, fit, sigmas=[0.95])
        return np.array([[ends[0][1], ends[-1][1]] for ends in found.values()])

    return profiles


def scipy_bootstrap(estimate):
    rng, mean = np.random.default_rng(0), solution(estimate)
    errors = (Y - mean) * np.sqrt(Y.size / (Y.size - len(estimate)))
    pools = (errors - errors.mean(axis=0)).T
    records = mean + np.stack([rng.choice(pool, (RECORDS, len(Y))) for pool in pools], axis=-1)
    return np.array([refit(lambda p, y=y: (solution(p) - y).ravel(), estimate)[0] for y in records])


def run() -> list[Row]:
    result = sysid.fit(LynxHare(), DATA, seed=0)
    estimate, stderr = result.to_frame()[["estimate", "stderr"]].to_numpy().T.copy()
    ours = result.profiles().to_frame()[["lower", "upper"]].to_numpy()
    peers = {
        "lmfit `conf_interval` with Numba": lmfit_profiles(estimate),
        "SciPy `leastsq` and `brentq` with Numba": lambda: scipy_profiles(estimate, stderr, result.loss),
    }
    rows = []
    for peer, call in peers.items():
        note = f"the ends differ by {np.abs(call() / ours - 1).max():.0e} at most"
        rows.append(
            Row("profiles of all six parameters", peer, *side_by_side(result.profiles, call), 10, note)
        )

    (seconds,) = side_by_side(lambda: result.bootstrap(RECORDS, seed=0))
    theirs, draws = timed(lambda: scipy_bootstrap(estimate))
    ratios = result.bootstrap(RECORDS, seed=0).draws.std(axis=0) / draws.std(axis=0)
    note = f"our standard errors are {ratios.min():.2f} to {ratios.max():.2f} of theirs, from other draws"
    return [
        *rows,
        Row(f"a bootstrap of {RECORDS:,}", "SciPy `leastsq` with Numba", seconds, theirs, 10, note),
    ]
