"""Fit again to many records that the fitted model could have given."""

from __future__ import annotations

import math
import warnings
from concurrent.futures import Executor
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from torchsysid.core.box import assign
from torchsysid.core.free import FreeParameters
from torchsysid.estimation.estimate import Estimate
from torchsysid.estimation.monitor import INTERRUPTED, Monitor
from torchsysid.estimation.parallel import in_order
from torchsysid.estimation.problem import Problem
from torchsysid.estimation.progress import Bar
from torchsysid.estimation.simulation import simulate
from torchsysid.estimation.stochastic.fitting import fit_noisily
from torchsysid.estimation.surface import Surface
from torchsysid.estimation.uncertainty.bands import simulator_for, solved
from torchsysid.estimation.uncertainty.bootstrap import Bootstrap
from torchsysid.estimation.uncertainty.fitted import Fitted, errors_at
from torchsysid.estimation.uncertainty.noise import Noise
from torchsysid.estimation.uncertainty.refit import polish, tolerance_for
from torchsysid.ode.engine import STORED
from torchsysid.ode.kernel.layout import ROW, ROW_STOP

#: The most records that are fitted side by side. Workers change neither this nor the answer.
TOGETHER = 64
#: An output with fewer residuals than this borrows those of the others.
FEW = 10


def bootstrap_of(
    result: Estimate, count: int, seed: int, executor: Executor | None, progress: bool | None
) -> Bootstrap:
    fitted, information = result.fitted, result.information
    if math.isnan(information.unit):
        raise ValueError("the fit leaves no residual to resample. Give the data an sd")
    if fitted.is_ode:
        width = information.covariance.root.shape[1]
        floats = 4 * len(fitted.data) * len(fitted.outputs) + len(fitted.data.experiments) * width**2
        size = max(1, min(TOGETHER, STORED // floats))
        refit = partial(_refit_ode, fitted, result.loss, information.dof)
    else:
        size, refit = 1, partial(_refit_state_space, fitted)
    sizes = [min(size, count - first) for first in range(0, count, size)]
    jobs = [(size, np.random.default_rng([seed, number])) for number, size in enumerate(sizes)]
    parts: list[np.ndarray] = []
    with Bar(progress, "bootstrap", "records", count) as bar, torch.no_grad():
        try:
            for part in in_order(executor, refit, jobs):
                parts.append(part)
                bar.show(min(len(parts) * size, count))
        except KeyboardInterrupt:
            if sum(map(len, parts)) < 2:
                raise
            warnings.warn(f"the bootstrap was interrupted after {sum(map(len, parts))} records", stacklevel=3)
    draws = np.concatenate(parts)
    good = np.isfinite(draws).all(axis=1)
    if good.sum() < 2:
        raise RuntimeError(f"only {good.sum()} of the {len(good)} records of the bootstrap could be fitted")
    return Bootstrap(result, draws[good], int((~good).sum()))


def _refit_ode(fitted: Fitted, loss: float, dof: float, job: tuple[int, np.random.Generator]) -> np.ndarray:
    """Each record gets jobs of its own in one schedule. The estimate is NaN for one that fails."""
    (surface, point), (count, rng) = fitted.surface(), job
    schedule, free = surface.objective.schedule, surface.objective.free
    y, weights = schedule.measurements()
    records = torch.from_numpy(_records(fitted, surface, point, dof, count, rng)).to(y.device)
    rows = schedule.rows[:-1].repeat(count, 1, 1)
    rows[..., 2 : 2 + y.shape[1]] = torch.where(weights > 0, records, 0.0)
    jobs = schedule.jobs.repeat(count, 1, 1)
    jobs[..., [ROW, ROW_STOP]] += len(y) * torch.arange(count, device=y.device)[:, None, None]
    many = replace(
        schedule,
        jobs=jobs.flatten(0, 1),
        rows=torch.cat([rows.flatten(0, 1), schedule.rows[-1:]]),
        experiments=schedule.experiments.repeat(count),
        source=np.tile(schedule.source, count),
    )
    starts, lanes = np.repeat(point[None], count, axis=0), np.arange(len(many.jobs)).reshape(count, -1)
    ends, losses = polish(surface.on_part(schedule=many), starts, tolerance_for(surface, loss), jobs=lanes)
    draws = fitted.theta.repeat(count, 1).cpu().numpy()
    draws[:, free.index[:, : free.directions].cpu().numpy()] = ends[..., : free.directions]
    return np.where(np.isfinite(losses)[:, None], draws, np.nan)


def _records(
    fitted: Fitted, surface: Surface, point: np.ndarray, dof: float, count: int, rng: np.random.Generator
) -> np.ndarray:
    """``[count, rows of the schedule, outputs]``, from the noise that the model or the data state, if any."""
    schedule = surface.objective.schedule
    if surface.likelihood:
        simulator = simulator_for(fitted, fitted.data)
        noise = Noise(simulator, fitted.theta, solved(simulator, fitted.theta))
        return noise.draws(count, int(rng.integers(2**62)))[:, schedule.source]
    y, weights = (part.cpu().numpy() for part in schedule.measurements())
    errors, present = errors_at(surface, point), weights > 0
    if math.isinf(dof):
        return y - errors + rng.standard_normal((count, *y.shape)) / np.where(present, weights, 1)
    resampled = np.empty((count, *y.shape))
    for k, column in enumerate(errors.T):
        pool = column[present[:, k]] if present[:, k].sum() >= FEW else errors[present]
        # A fit makes its residuals too small, by its share of the degrees of freedom.
        spread = math.sqrt(np.square(pool).mean() * present.sum() / dof)
        resampled[..., k] = rng.choice((pool - pool.mean()) * spread / (pool.std() or 1), (count, len(y)))
    return y - errors + resampled


def _refit_state_space(fitted: Fitted, job: tuple[int, np.random.Generator]) -> np.ndarray:
    """Simulate one record, with the gaps of the real one, and search from the estimate."""
    model, data, seeds = fitted.problem().model, fitted.data, job[1].integers(2**62, size=2).tolist()
    free = FreeParameters(model, data.experiments)
    before, engine = free.values(), fitted.engine_for_variants
    try:
        assign(free.tensors, fitted.theta)
        drawn = simulate(model, data, seed=seeds[0], engine=engine)[list(fitted.outputs)].to_numpy()
        record = np.where(np.isnan(fitted.measurements(data)), np.nan, drawn)
        columns = dict(zip(fitted.outputs, record.T, strict=True))
        problem = Problem(model, data.with_columns(columns), seed=seeds[1], **fitted.options)
        finding = fit_noisily(problem, "local", Monitor(), seeds[1], None)
    finally:
        assign(free.tensors, before)
    if finding.message == INTERRUPTED:
        raise KeyboardInterrupt
    return np.where("loss" in finding.details, finding.theta[None].cpu().numpy(), np.nan)
