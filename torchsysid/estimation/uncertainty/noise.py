"""Draws and quantiles of the measurements of an ODE model whose ``observe`` returns a distribution."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch import distributions as dist

from torchsysid.core.batching import Batched
from torchsysid.core.calling import REJECTIONS, Calling
from torchsysid.core.importing import library
from torchsysid.estimation.simulation import Simulator
from torchsysid.filtering.drawing import Drawing
from torchsysid.models.laws import as_law, draw, parts_of
from torchsysid.ode.eager import EagerSystem

#: For the quantiles of a law that has no formula for them.
DRAWS = 4000
#: Laws whose quantiles SciPy has and torch has not: its name for each, and its arguments.
_IN_SCIPY: dict[type, tuple[str, Callable[[Any], tuple[Tensor, ...]]]] = {
    dist.Bernoulli: ("bernoulli", lambda law: (law.probs,)),
    dist.Beta: ("beta", lambda law: (law.concentration1, law.concentration0)),
    dist.Binomial: ("binom", lambda law: (law.total_count, law.probs)),
    dist.Gamma: ("gamma", lambda law: (law.concentration, 0 * law.rate, 1 / law.rate)),
    dist.MultivariateNormal: ("norm", lambda law: (law.mean, law.stddev)),
    dist.NegativeBinomial: ("nbinom", lambda law: (law.total_count, 1 - law.probs)),
    dist.Poisson: ("poisson", lambda law: (law.rate,)),
    dist.StudentT: ("t", lambda law: (law.df, law.loc, law.scale)),
}


class Noise:
    """The law of each row at ``theta``, for which the simulator gave ``values``. Rows are in the data's order."""

    def __init__(self, simulator: Simulator, theta: Tensor, values: Tensor) -> None:
        objective = simulator.objective
        self.system, schedule = objective.engine.system, objective.schedule
        elapsed, times = schedule.rows[:-1, :2].T
        clock, jobs = elapsed.cpu().numpy(), np.repeat(np.arange(len(schedule.jobs)), schedule.counts)
        segments = [schedule.segments_at(job, clock[a:b]) for job, (a, b) in enumerate(schedule.spans[:, :2])]
        inputs = EagerSystem(self.system).inputs(schedule.segments[np.concatenate(segments)], elapsed)
        back = np.argsort(schedule.source)
        local = objective.work(theta[None]).theta[jobs[back]]
        self.rows = local, times[back], values[:, : self.system.n], inputs[back]
        self.generator = torch.Generator(theta.device)

    def draws(self, count: int, seed: int) -> np.ndarray:
        """``[count, rows, outputs]``, all independent."""

        def of_row(local: Tensor, *row: Tensor) -> tuple[Tensor]:
            with self._law(local, *row) as law:
                if not _is_torchs(law):
                    local[0].item()  # vmap refuses this. It would give all rows the same noise of NumPy's
                return (draw(law, (count,)).double().reshape(count, -1),)

        self.generator.manual_seed(seed)
        return Batched(of_row)(*self.rows)[0].transpose(0, 1).cpu().numpy()

    def quantiles(self, shares: np.ndarray) -> np.ndarray:
        """``[shares, rows, outputs]``, exact where every law has a formula. ``shares`` are symmetric."""
        with contextlib.suppress(RuntimeError, TypeError, *REJECTIONS):  # a fault of the model's comes again
            return self._exact_quantiles(shares)
        ends = []
        for row in zip(*self.rows, strict=True):
            self.generator.manual_seed(0)  # the same numbers in all rows make a smooth curve
            with self._law(*row) as law:
                drawn = draw(law, (DRAWS,)).double().reshape(DRAWS, -1)
            ends.append(np.quantile(drawn.cpu().numpy(), shares, axis=0))
        return np.stack(ends, axis=1)

    def _exact_quantiles(self, shares: np.ndarray) -> np.ndarray:
        kinds: list[type] = []

        def of_row(*row: Tensor) -> list[Tensor]:
            """For each part, SciPy's arguments or else the quantiles themselves."""
            found = []
            with self._law(*row) as law:
                if not _is_torchs(law):
                    raise NotImplementedError
                for part in parts_of(law):
                    kinds.append(type(part))
                    if type(part) in _IN_SCIPY:
                        found.append(torch.broadcast_tensors(*_IN_SCIPY[type(part)][1](part)))
                    else:
                        found.append([part.icdf(torch.full(part.batch_shape, p)) for p in shares.tolist()])
                return [torch.stack(list(values)).reshape(len(values), -1) for values in found]

        ends = []
        for found, kind in zip(torch.vmap(of_row)(*self.rows), kinds, strict=True):
            values = found.transpose(0, 1).cpu().numpy()
            if kind in _IN_SCIPY:
                values = getattr(library("scipy.stats"), _IN_SCIPY[kind][0]).ppf(
                    shares[:, None, None], *values
                )
            ends.append(np.sort(values, axis=0))  # torch gives those of a falling transform in reverse
        return np.concatenate(ends, axis=2)

    @contextlib.contextmanager
    def _law(self, local: Tensor, t: Tensor, x: Tensor, u: Tensor) -> Iterator[dist.Distribution]:
        arguments = [part.clone() for part in (t, x, *[u] * bool(len(u)))]
        call = Calling(self.system.free.stand_ins(local), local.device, local.sum())
        with torch.no_grad(), call, Drawing(self.generator):
            yield as_law(self.system.model.observe(*arguments))


def _is_torchs(law: dist.Distribution) -> bool:
    """Whether it is made of torch's own classes, whose methods agree with each other."""
    return all(type(part).__module__.startswith("torch.distributions") for part in parts_of(law))
