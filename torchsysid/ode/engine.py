"""What an ODE engine does, and the derivatives that any engine can get from differences."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from torchsysid.core.box import VAST, Box
from torchsysid.ode.kernel.layout import BAD_MEASUREMENT, Settings
from torchsysid.ode.schedule import Schedule
from torchsysid.ode.system import System

#: The most floats that one pass stores.
STORED = 2**23
#: The loosest tolerance at which differences of solutions are taken for a gradient that a user asked for.
GRADIENT_RTOL = 1e-12
#: How many times the steps of its loss such a gradient may take.
PATIENCE = 30


class Work(NamedTuple):
    """Lane i solves job ``job[i]`` of the schedule with the local parameters ``theta[i]``."""

    theta: Tensor
    job: Tensor
    schedule: Schedule
    settings: Settings

    def take(self, lanes: slice | Tensor) -> Work:
        return self._replace(theta=self.theta[lanes], job=self.job[lanes])

    def tighter(self, rtol: float) -> Work:
        """With a tolerance no looser than this."""
        return self._replace(settings=self.settings._replace(rtol=min(self.settings.rtol, rtol)))

    def longest(self) -> int:
        """The most rows that a lane has."""
        counts = self.schedule.counts
        return int(counts[0] if len(counts) == 1 else counts[self.job.cpu().numpy()].max(initial=0))

    def parts(self, floats_per_row: int) -> Iterator[Work]:
        """Runs of lanes that are small enough to store."""
        size = max(1, STORED // max(1, floats_per_row * self.longest()))
        return (self.take(slice(first, first + size)) for first in range(0, len(self.theta), size))


class Expansion(NamedTuple):
    """For each lane, the loss and its derivatives for the free local parameters. Garbage where ``status`` is not 0."""

    loss: Tensor
    gradient: Tensor
    curvature: Tensor  # Gauss-Newton's, or Fisher's information: never indefinite
    status: Tensor

    def checked_gradient(self) -> Tensor:
        """The gradient, NaN in a lane that failed."""
        return self.gradient.masked_fill(self.status[:, None] != 0, torch.nan)


class Differentiable(NamedTuple):
    """Each lane's loss and status. The ``gradient`` of parameters that all lanes share may stand in one of them."""

    loss: Tensor
    status: Tensor
    gradient: Callable[[], Tensor]


def flag_unless_finite(loss: Tensor, status: Tensor) -> Tensor:
    """The statuses, with a failure for each solved lane whose loss is not finite."""
    return status.masked_fill((status == 0) & ~loss.isfinite(), BAD_MEASUREMENT)


class Engine(ABC):
    """Solves a system as it was when the engine was made. Statuses are those of ``kernel.layout``."""

    name: str

    def __init__(self, system: System) -> None:
        self.system = system

    @property
    @abstractmethod
    def slowness(self) -> int:
        """0 if compiled, 1 if torch runs candidates together, 2 if it runs them one by one."""

    @abstractmethod
    def rows(self, work: Work) -> tuple[Tensor, Tensor]:
        """``[lanes, longest, values]``, zero beyond a lane's rows, and the statuses.

        The values are those of ``System.terms`` for a schedule with measurements, else of ``System.outputs``.
        """

    @abstractmethod
    def losses(self, work: Work) -> tuple[Tensor, Tensor]:
        """Each lane's loss and status. A solved lane's loss may still be NaN."""

    def differentiable(self, work: Work, box: Box) -> Differentiable:
        """The losses of one candidate's lanes, with a way to get their gradients later."""
        return Differentiable(*self.losses(work), lambda: self._patiently(work, box))

    def _patiently(self, work: Work, box: Box) -> Tensor:
        """The gradient of lanes that were solved. It may need far more steps than their loss did."""
        slopes, old = self.gradient(work, box), work.settings
        if slopes.isnan().any():
            longer = old._replace(steps=PATIENCE * old.steps, steps_per_stop=PATIENCE * old.steps_per_stop)
            return self.gradient(work._replace(settings=longer), box)
        return slopes

    def gradient(self, work: Work, box: Box) -> Tensor:
        """``[lanes, directions]``, NaN in a lane that fails. ``box`` has the limits of the free local entries."""
        return self.expansion(work.tighter(GRADIENT_RTOL), box).checked_gradient()

    def expansion(self, work: Work, box: Box) -> Expansion:
        """The quadratic model of each lane's loss, here by central differences."""
        count = 1 + 2 * self.system.free.directions
        parts = [self._differences(part, box) for part in work.parts(count * (1 + 4 * self.system.m))]
        return Expansion(*(torch.cat(columns) for columns in zip(*parts, strict=True)))

    def _noise(self, work: Work) -> float:
        """The relative error by which neighbouring solutions differ."""
        return max(work.settings.rtol, 1e-10)

    def _reach(self, work: Work, box: Box) -> Tensor:
        """``[lanes, directions]``: a change that would be large for each entry."""
        centre = work.theta[:, : len(box.width)]
        least = torch.where(centre == 0, 1e-3, 1e-6) * torch.where(box.width > VAST, 1.0, box.width)
        return torch.minimum(torch.maximum(centre.abs(), torch.where(box.log, 0.0, least)), box.slope(centre))

    def _steps(self, work: Work, box: Box) -> Tensor:
        """Steps for differences, which balance that noise against the third derivative."""
        return 0.2 * self._noise(work) ** (1 / 3) * self._reach(work, box)

    def _differences(self, work: Work, box: Box) -> Expansion:
        size = self.system.free.directions
        centre = work.theta[:, :size]
        step = self._steps(work, box)
        # Beside a bound, both points lie on the inner side.
        up = torch.where(centre + step > box.upper, centre - 2 * step, centre + step)
        down = torch.where(centre - step < box.lower, centre + 2 * step, centre - step)
        ends = torch.stack([up, down], dim=1)
        points = work.theta[:, None, None, :].repeat(1, 2, size, 1)
        points[..., :size].diagonal(dim1=2, dim2=3).copy_(ends)
        points = torch.cat([work.theta[:, None], points.flatten(1, 2)], dim=1)
        spread = work._replace(theta=points.flatten(0, 1), job=work.job.repeat_interleave(1 + 2 * size))
        values, status = (part.unflatten(0, points.shape[:2]) for part in self.rows(spread))

        # The slope of the parabola through the three points, or next to a failure, of the line through two.
        quantities = values.shape[-1] // 2
        failed, offsets = status[:, 1:].unflatten(1, (2, size)) != 0, ends - centre[:, None]
        shares = torch.where(failed.flip(1), 1.0, offsets.flip(1) / (offsets.flip(1) - offsets))
        rises = (values[:, 1:, :, : 1 + quantities] - values[:, :1, :, : 1 + quantities]).unflatten(
            1, (2, size)
        )
        parts = rises * (shares / offsets)[..., None, None]
        slopes = (parts.masked_fill(failed[..., None, None], 0.0) if failed.any() else parts).sum(dim=1)
        scaled = (slopes[..., 1:] * values[:, :1, :, 1 + quantities :]).flatten(2)
        return Expansion(values[:, 0, :, 0].sum(1), slopes[..., 0].sum(2), scaled @ scaled.mT, status[:, 0])
