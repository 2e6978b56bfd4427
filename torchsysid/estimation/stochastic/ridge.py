"""Follow a ridge of a noisy likelihood. A curved one, or one that ends on a bound, passes for a bowl."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from torchsysid.estimation.stochastic.curvature import measure_bowl
from torchsysid.estimation.stochastic.repeats import Repeats
from torchsysid.optim.gaussian_process.region import Region

#: An entry that goes this many standard errors at next to no cost is undetermined. A bowl would rise by 4.5.
_FAR = 3.0
#: How many times its variance with the others held an entry's variance must be, for a ridge to be suspected.
_SUSPECT = 3.0
_STEPS, _RUNS = 7, 8


@dataclass(frozen=True)
class Ridges:
    """Walks from ``estimate`` in which one entry is moved, and the others follow to their best values.

    Attributes:
        covariance: as measured, and zero for the entries that are held.
        level: the loss at the estimate.
        noise: the standard deviation of a loss.
    """

    loss: Callable[[Tensor], Tensor]
    estimate: Tensor
    covariance: Tensor
    level: float
    noise: float
    limits: tuple[Tensor, Tensor]
    generator: torch.Generator

    def undetermined(self, on_bound: Tensor) -> Tensor:
        """``[n]``: the entries on a ridge that leaves a bound, or that runs along the strongest correlation."""
        found, errors = torch.zeros_like(on_bound), self.covariance.diagonal().sqrt()
        (free,) = errors.nonzero(as_tuple=True)
        if not len(free):
            return found
        for entry in on_bound.nonzero()[:, 0].tolist():
            near_lower = 2 * self.estimate[entry] < self.limits[0][entry] + self.limits[1][entry]
            step = torch.zeros_like(errors)
            step[entry] = 0.01 if near_lower else -0.01
            found |= self._walk(entry, step, free, growth=1.6)
        correlation = self.covariance[free][:, free] / errors[free] / errors[free, None]
        inflation = torch.linalg.pinv(correlation, hermitian=True).diagonal()
        if inflation.max() > _SUSPECT:
            entry = int(free[inflation.argmax()])
            step = 0.8 * self.covariance[entry] / errors[entry]
            for sign in (1, -1):
                if not found[entry]:
                    found |= self._walk(entry, sign * step, free[free != entry], growth=1.2)
        return found

    def _walk(self, entry: int, step: Tensor, others: Tensor, growth: float) -> Tensor:
        """The entries that have gone far, if the loss has not risen on the way. Otherwise none."""
        point, errors = self.estimate, self.covariance.diagonal().sqrt()
        held = self.covariance[entry].outer(self.covariance[entry]) / errors[entry].square().clamp(min=1e-300)
        across = Region(point[others], (self.covariance - held)[others][:, others]).root
        for _ in range(_STEPS):
            reached = self._floor((point + step).clamp(*self.limits), others, across)
            if Repeats(self.loss(reached.expand(_RUNS, -1))).loss > self.level + 0.4 + self.noise:
                break
            point, step = reached, growth * (reached - point)
            distances = torch.where(errors > 0, (point - self.estimate).abs() / errors, 0.0)
            if distances.max() > _FAR:
                return (distances > 1).index_fill(0, torch.tensor(entry, device="cpu"), True)
        return torch.zeros_like(errors, dtype=torch.bool)

    def _floor(self, point: Tensor, others: Tensor, across: Tensor) -> Tensor:
        """One step of Newton's method in ``others``, whose standard errors are about the rows of ``across``."""

        def loss(values: Tensor) -> Tensor:
            return self.loss(point.repeat(len(values), 1).index_copy(1, others, values).clamp(*self.limits))

        centre, rise = point[others], max(1.0, 4 * self.noise)
        axes, room = across * math.sqrt(2 * rise), torch.full_like(centre, 0.3)
        bowl = measure_bowl(loss, centre, loss(centre[None]), axes, room, rise, 0, self.generator)
        if bowl is None:
            return point
        move = (-bowl.slope / bowl.curvature.clamp(min=0.2 * rise)).clamp(-2, 2) @ bowl.axes
        return point.index_copy(0, others, centre + move).clamp(*self.limits)
