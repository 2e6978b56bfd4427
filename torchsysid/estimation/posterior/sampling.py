"""``sample_posterior``: draws from the posterior of any model."""

from __future__ import annotations

import warnings
from concurrent.futures import Executor
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchsysid.core.box import assign
from torchsysid.core.options import count, optional_count
from torchsysid.data import Data
from torchsysid.estimation.fitting import fit
from torchsysid.estimation.monitor import INTERRUPTED
from torchsysid.estimation.options import chosen_seed
from torchsysid.estimation.posterior.density import Density
from torchsysid.estimation.posterior.modes import stacked_modes
from torchsysid.estimation.posterior.result import Posterior
from torchsysid.estimation.posterior.sampler import Sampler, thinning
from torchsysid.estimation.problem import Problem
from torchsysid.estimation.progress import Bar
from torchsysid.estimation.stochastic.repeats import RUNS, quieten
from torchsysid.models.ode import ODE


def sample_posterior(
    model: Any,
    data: Data,
    *,
    draws: int = 1000,
    chains: int = 4,
    seed: int | None = None,
    warmup: int | None = None,
    thin: int | None = None,
    refit: bool = True,
    executor: Executor | None = None,
    progress: bool | None = None,
    **problem_options: Any,
) -> Posterior:
    """Sample the parameters' posterior by adaptive Metropolis-Hastings. The model keeps its values.

    For a ``StateSpace`` this is particle Metropolis-Hastings, which is exact for any number of particles.
    That number is raised where the filter's noise would make the chains stick. For least squares without
    ``sd``, the shared variance is integrated out under the prior 1 / variance.

    A parameter's ``prior`` is cut off at its bounds. Without one, it is uniform between them in physical
    units, also where it is searched on the log scale.

    Args:
        draws: how many to keep from each chain. Ctrl-C after the warm-up gives those made so far.
        warmup: steps in which the proposal is learnt. By default from 300 to 5,000, until the chains agree.
        thin: steps for each kept draw. By default from 1 to 20, by how well the warm-up mixed.
        refit: whether to run ``fit`` for a start, and to look for other modes. Otherwise the chains start
            around the model's values.
        executor: runs one chain in each job. The draws are the same as without it.
        progress: whether to show a progress bar. By default only on a terminal.
        problem_options: as for ``Problem``, such as ``particles``.
    """
    draws, chains = count("draws", draws), count("chains", chains)
    warmup, thin = optional_count("warmup", warmup, least=0), optional_count("thin", thin)
    warming = Bar(progress, "warm-up", "steps", warmup)
    seeds = np.random.default_rng(chosen_seed(seed)).integers(2**62, size=4).tolist()
    fit_seed, filter_seed, own_seed, modes_seed = seeds
    problem = Problem(model, data, seed=filter_seed, **problem_options)
    starts = [problem.free.values()]
    density = Density(problem)
    density.log_prior(starts[0][None].cpu())  # a faulty prior shows before the fit has cost anything
    if refit:
        starts.append(_fitted(problem, seed=fit_seed, progress=progress, **problem_options))
    if not isinstance(model, ODE):
        quieten(problem, lambda: problem.losses(starts[-1].expand(RUNS, -1)).cpu())

    sampler = Sampler(density, chains, torch.Generator().manual_seed(own_seed), executor)
    with warming:
        centre = _best_start(density, sampler, starts)
        stacked = stacked_modes(density, centre, torch.Generator().manual_seed(modes_seed)) if refit else None
        if stacked is not None:
            sampler.density, centre = stacked, stacked.centres[0]
        start, proposal = sampler.begin(centre)
        recent, proposal = sampler.warm_up(start, proposal, warmup, warming.show)
    thin = thin or thinning(recent)
    with Bar(progress, "sampling", "steps", draws * thin) as bar:
        walk = sampler.keep(recent, proposal, draws, thin, bar.show)

    points = walk.points if stacked is None else stacked.unstack(walk.points, walk.seeds)
    values = density.values(points).to(problem.free.device)
    posterior = Posterior.of(problem, values, walk.accepted.double().mean().item(), thin)
    if not posterior.converged:
        warnings.warn(posterior.message, RuntimeWarning, stacklevel=2)
    return posterior


def _fitted(problem: Problem, **options: Any) -> Tensor:
    free = problem.free
    before = free.values()
    try:
        if fit(problem.model, problem.data, **options).message == INTERRUPTED:
            raise KeyboardInterrupt
        return free.values()
    finally:
        assign(free.tensors, before)


def _best_start(density: Density, sampler: Sampler, starts: list[Tensor]) -> Tensor:
    """The most probable of the starts and of points near them.

    A start on a bound has no density until it moves inside, and a prior may rule out a start altogether.
    """
    points = torch.cat([density.points(torch.stack(starts), 10.0**-power) for power in (12, 6, 4, 3, 2)])
    points = points.unique(dim=0)
    heights = sampler.score(points)
    if not heights.isfinite().any():
        spread = points.new_empty(20_000, points.shape[1]).normal_(generator=sampler.generator)
        reach = torch.logspace(-2, 1.5, len(spread), dtype=spread.dtype, device=spread.device)[:, None]
        points = density.points(starts[-1]) + spread * reach
        points = points[density.log_prior(density.values(points)).isfinite()][:200]
        heights = sampler.score(points) if len(points) else heights
    if not heights.isfinite().any():
        raise ValueError(
            "the posterior is zero at the start and everywhere that was tried around it. Check that each "
            "prior overlaps its parameter's bounds, and that the model has a finite loss there"
        )
    return points[heights.argmax()]
