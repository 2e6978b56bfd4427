"""A whole PF-GPO fit against the stock BoTorch loop.

Both get the OMXS30 series, our compiled filter with 1,000 particles, and 100 filter runs to search with. Our
time also includes the fresh runs for the log-likelihood and the standard errors, which the loop goes without.
"""

from __future__ import annotations

import statistics
import warnings

import torch
from botorch.acquisition import PosteriorMean, UpperConfidenceBound
from botorch.fit import fit_gpytorch_mll
from botorch.models import SingleTaskGP
from botorch.models.transforms import Normalize
from botorch.optim import optimize_acqf
from botorch.utils.sampling import draw_sobol_samples
from gpytorch.mlls import ExactMarginalLogLikelihood

import torchsysid as sysid
from benchmarks.harness import Row, duration, timed
from tests.state_space_problems import STATE_SPACE
from torchsysid.core.box import assign

SEEDS = range(3)


def stock_loop(model: sysid.StateSpace, data: sysid.Data, seed: int) -> None:
    """BoTorch's defaults, 20 initial points, and a refit at each further point."""
    torch.manual_seed(seed)
    problem = sysid.Problem(model, data, seed=seed)
    x = draw_sobol_samples(problem.bounds, 20, 1)[:, 0]
    y = -problem.losses(x)
    while True:
        process = SingleTaskGP(x, y[:, None], input_transform=Normalize(x.shape[1], bounds=problem.bounds))
        fit_gpytorch_mll(ExactMarginalLogLikelihood(process.likelihood, process))
        aim = PosteriorMean(process) if len(x) == 100 else UpperConfidenceBound(process, beta=1.96**2)
        point, _ = optimize_acqf(aim, problem.bounds, q=1, num_restarts=5, raw_samples=256)
        if len(x) == 100:
            return assign(list(model.parameters()), point[0])
        x, y = torch.cat([x, point]), torch.cat([y, -problem.losses(point)])


def ours(model: sysid.StateSpace, data: sysid.Data, seed: int) -> None:
    sysid.fit(model, data, max_evaluations=100, seed=seed)


def run() -> list[Row]:
    warnings.filterwarnings("ignore", module="botorch|linear_operator")
    reference = STATE_SPACE["omxs30"]
    data = reference.data()
    first, _ = timed(lambda: ours(reference.model(), data, 0))
    times: dict[object, list[float]] = {ours: [], stock_loop: []}
    gaps: dict[object, list[float]] = {ours: [], stock_loop: []}
    for seed in SEEDS:
        for fit in (ours, stock_loop):
            model = reference.model()
            times[fit].append(timed(lambda fit=fit, model=model, seed=seed: fit(model, data, seed))[0])
            gaps[fit].append(reference.gap(model))
    mine, theirs = (statistics.median(gaps[fit]) for fit in (ours, stock_loop))
    note = (
        f"exact log-likelihood lost, median of {len(SEEDS)} seeds: {mine:.2g} against {theirs:.3g}; "
        f"our first call {duration(first)}"
    )
    seconds = (statistics.median(times[fit]) for fit in (ours, stock_loop))
    return [Row("PF-GPO on OMXS30, 100 evaluations", "stock BoTorch loop, our filter", *seconds, 5, note)]
