"""Choose the inputs or the sampling times of the next experiment."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from torchsysid.core.options import count
from torchsysid.data.table import Data
from torchsysid.estimation.options import chosen_seed
from torchsysid.estimation.result import Result
from torchsysid.estimation.uncertainty.covariance import squares
from torchsysid.estimation.uncertainty.curvature import magnitudes
from torchsysid.estimation.uncertainty.plans import Plans
from torchsysid.ode.schedule import Schedule
from torchsysid.optim.search import Search

#: Every entry is taken as known to within this many times its size, which keeps a singular plan comparable.
VAGUE = 1e3
SEARCHERS, MOST_GENERATIONS = 4, 2000


@dataclass(frozen=True, repr=False)
class Design:
    """A planned experiment.

    Attributes:
        data: its rows, with the inputs, and with the predicted outputs where they are to be measured.
        times: when to measure.
        stderr: for each entry, the standard errors expected from the ``template`` and from the ``design``.
        efficiency: how many runs of the template give as much information as one of this design.
    """

    data: Data
    times: np.ndarray
    stderr: pd.DataFrame
    efficiency: float

    def __repr__(self) -> str:
        return f"A design worth {self.efficiency:.3g} runs of the template. Standard errors:\n{self.stderr}"


def design_experiment(
    result: Result,
    template: Data | None = None,
    *,
    inputs: Mapping[str, tuple[float, float]] | None = None,
    pieces: int = 10,
    samples: int | None = None,
    criterion: str = "D",
    parameters: Sequence[str] | None = None,
    seed: int | None = None,
) -> Design:
    """The experiment whose Fisher information, at the estimate of an ODE fit, is largest.

    Args:
        template: one experiment, by default the fitted one. It sets the duration and all that is not chosen.
        inputs: column -> its limits. An input gets ``pieces`` levels, each for an equal run of the rows. A
            column of impulses gets an amount for each dose that it has.
        samples: choose this many sampling times, in place of the template's.
        criterion: ``"D"`` minimises the volume of the confidence region, ``"A"`` the mean relative variance.
        parameters: the names that matter, by default all. The others are still taken as unknown.
    """
    if not isinstance(result, Result) or not result.fitted.is_ode:
        raise TypeError("design_experiment needs the result of fitting an ODE model")
    if criterion not in ("D", "A"):
        raise ValueError(f"criterion must be 'D' or 'A', not {criterion!r}")
    if not inputs and samples is None:
        raise ValueError("say what to choose: inputs={'u': (lower, upper)}, samples=8, or both")
    plans = Plans(result, result.rows(template), inputs or {}, count("pieces", pieces), samples)
    judge = _Judge(result, plans, criterion, parameters)
    best = _searched(plans, judge, chosen_seed(seed))
    covariances = np.concatenate([judge.covariances(plans.data(unit)) for unit in (None, best[None])])
    before, after = judge.costs(covariances)
    variances, assumed = covariances.diagonal(axis1=1, axis2=2), squares(covariances) / VAGUE**2
    stderr = np.where(assumed > 0.1 * variances, np.inf, np.sqrt(variances) * judge.scale)
    table = pd.DataFrame(stderr.T, [result.names[k] for k in judge.entries], ["template", "design"])
    return Design(*plans.finished(best), table, math.exp(before - after))


def _searched(plans: Plans, judge: _Judge, seed: int) -> np.ndarray:
    """The point of the unit box with the best plan that the adaptive random search finds."""
    generator = torch.Generator().manual_seed(seed)
    starts = torch.rand(SEARCHERS, plans.size, generator=generator, dtype=torch.float64)
    ends = torch.zeros_like(starts[0]), torch.ones_like(starts[0])
    search = Search(starts, *ends, step=0.3, directions=16, generator=generator)
    best, least, level, since = starts[0].numpy(), math.inf, math.inf, 0

    def score(unit: Tensor) -> Tensor:
        nonlocal best, least
        costs = judge.costs(judge.covariances(plans.data(unit.numpy())))
        if costs.min() < least:
            best, least = unit[int(costs.argmin())].numpy().copy(), costs.min()
        return torch.from_numpy(costs)

    for generation in range(MOST_GENERATIONS):
        search.step(score)
        if least < level - 1e-3:
            level, since = least, generation
        if generation - since > 30 + 2 * plans.size:
            break
    if least == math.inf:
        raise RuntimeError("the model fails for every plan that was tried. Narrow the limits of the inputs")
    return best


class _Judge:
    """The covariance that each experiment would give on its own, in units of each entry's size."""

    def __init__(
        self, result: Result, plans: Plans, criterion: str, parameters: Sequence[str] | None
    ) -> None:
        self.surface, point = result.fitted.surface()
        self.declared, self.criterion, self.unit = plans.declared, criterion, result.information.known_unit()
        free, known = self.surface.objective.free, result.fitted.data.experiments
        (label,) = plans.template.experiments
        if label not in known and not free.shared_only:
            raise ValueError(
                f"the model has parameters for each experiment, and none for the template's {label!r}"
            )
        job = known.index(label) if label in known else 0
        self.point, self.entries = point[job], free.index[job, : free.directions].tolist()
        values = self.point[: free.directions]
        self.scale = np.where(values == 0, magnitudes(self.surface, values), np.abs(values))
        self.wanted = np.flatnonzero(np.isin(self.entries, result.entries(parameters)))
        if not len(self.wanted):
            raise ValueError(f"the template's experiment, {label!r}, sees none of {parameters}")

    def covariances(self, data: Data) -> np.ndarray:
        """``[experiments, D, D]``, NaN where the model fails."""
        declared = self.declared._replace(t0=self.declared.t0 or 0.0)
        schedule = Schedule.of(declared, data, self.surface.objective.free.device, True)
        jobs = np.arange(len(data.experiments))[:, None]
        losses, _, curvature = self.surface.on_part(schedule=schedule).expansions(
            np.tile(self.point, (len(jobs), 1, 1)), jobs
        )
        good = np.isfinite(losses)[:, None, None]
        information = np.where(good, curvature[:, 0], 0) * np.outer(self.scale, self.scale) / (2 * self.unit)
        values, vectors = np.linalg.eigh(information)
        return np.where(good, vectors / (values.clip(0)[:, None] + VAGUE**-2) @ vectors.mT, np.nan)

    @np.errstate(all="ignore")
    def costs(self, covariances: np.ndarray) -> np.ndarray:
        """The logarithm of a typical variance, so that a difference is that of a number of runs."""
        block = covariances[:, self.wanted[:, None], self.wanted]
        if self.criterion == "D":
            costs = np.linalg.slogdet(block).logabsdet / len(self.wanted)
        else:
            costs = np.log(np.trace(block, axis1=1, axis2=2))
        return np.where(np.isfinite(costs), costs, np.inf)
