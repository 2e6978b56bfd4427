"""The torch engine: torchdiffeq where it can, and the kernel's steppers uncompiled where it cannot."""

from __future__ import annotations

from functools import cache

import numpy as np
import torch
from torch import Tensor

from torchsysid.core.box import Box
from torchsysid.core.originals import RefuseOriginals
from torchsysid.ode.adjoint.probe import arbitrary
from torchsysid.ode.diffeq import solve_with_torchdiffeq
from torchsysid.ode.eager import EagerSystem
from torchsysid.ode.engine import Differentiable, Engine, Expansion, Work, flag_unless_finite
from torchsysid.ode.kernel.layout import STIFF
from torchsysid.ode.retries import with_regrowth, with_switch
from torchsysid.ode.system import System
from torchsysid.ode.uncompiled import solve_uncompiled

#: Experiments in one batch. It is solved at the times of them all.
TOGETHER = 32
#: Up to this many parameters, gradients come from differences, which nothing in a model can mislead.
FEW = 40
#: The tightest tolerance that a derivative rounded to float32 can meet.
FLOAT32_RTOL = 1e-6


class TorchEngine(Engine):
    name = "torch"

    def __init__(self, system: System, probe: Work) -> None:
        """Calls the model once for the lane of ``probe``, so that its faults show before any long work."""
        super().__init__(system)
        self.eager = eager = EagerSystem(system)
        self.uncompiled = False  # whether some lane has left torchdiffeq, and takes its own steps
        self._confirmed = False  # whether a difference has agreed with autograd
        with torch.no_grad(), RefuseOriginals(system.free.tensors):
            theta, zero = probe.theta.expand(2, -1), probe.theta.new_zeros(2)
            row, segment = probe.schedule.rows[:1].expand(2, -1), probe.schedule.segments[:1].expand(2, -1)
            x, origin = eager.initial(theta, segment), row[:, 1] - row[:, 0]
            eager.rate(theta, origin, zero, x, segment)
            eager.ahead(theta, origin, zero, x, segment, zero + 1)
            self.width = eager.row_values(theta, row, x, segment).shape[1]

    @property
    def slowness(self) -> int:
        return 2 if self.eager.looping else 1

    def rows(self, work: Work) -> tuple[Tensor, Tensor]:
        work, rows = self._attainable(work), work.longest()
        values, status = (
            work.theta.new_zeros(len(work.theta), rows, self.width),
            work.theta.new_zeros(len(work.theta)),
        )
        job = work.job.cpu().numpy()
        groups = np.unique(job, return_inverse=True)[1] // TOGETHER
        groups[work.schedule.counts[job] == 0] = -1
        for group in range(groups.max(initial=-1) + 1):
            lanes = torch.from_numpy(np.flatnonzero(groups == group)).to(work.job.device)
            if len(lanes):
                values[lanes], status[lanes] = self._rows(work.take(lanes), rows)
        measured = work.schedule.rows.shape[1] > 2
        return values, flag_unless_finite(values[..., 0].sum(1), status) if measured else status

    def _rows(self, work: Work, rows: int) -> tuple[Tensor, Tensor]:
        states, status = with_regrowth(lambda lanes: self._states(lanes, rows), work, rows)
        schedule, job = work.schedule, work.job.cpu().numpy()
        positions, real = schedule.row_grid(job, rows)
        times, segments = schedule.rows[:, 0].cpu().numpy()[positions], np.empty_like(positions)
        for number in np.unique(job):
            segments[job == number] = schedule.segments_at(number, times[job == number])
        lane, column = map(torch.from_numpy, np.nonzero(real & (status == 0).cpu().numpy()[:, None]))
        values = states.new_zeros(len(job), rows, self.width)
        if len(lane):
            row, segment = (torch.from_numpy(index)[lane, column] for index in (positions, segments))
            parts = (work.theta[lane], schedule.rows[row], states[lane, column], schedule.segments[segment])
            values[lane, column] = self.eager.row_values(*parts)
        return values, status

    def _states(self, work: Work, rows: int) -> tuple[Tensor, Tensor]:
        def attempt(lanes: Work, implicit: bool) -> tuple[Tensor, Tensor]:
            self.uncompiled = True
            return solve_uncompiled(self.eager, lanes, rows, implicit)

        if self.system.declared.algebraic:
            return attempt(work, True)
        states, status = solve_with_torchdiffeq(self.eager, work, rows)
        dropped = (status == STIFF).nonzero()[:, 0]
        if len(dropped):
            states[dropped], status[dropped] = with_switch(attempt, work.take(dropped), False)
        return states, status

    def losses(self, work: Work) -> tuple[Tensor, Tensor]:
        together = min(len(work.schedule.jobs), TOGETHER)
        parts = [self.rows(part) for part in work.parts(self.width + together * self.system.n)]
        return torch.cat([values[..., 0].sum(1) for values, _ in parts]), torch.cat(
            [status for _, status in parts]
        )

    def expansion(self, work: Work, box: Box) -> Expansion:
        return super().expansion(self._attainable(work), box)

    def differentiable(self, work: Work, box: Box) -> Differentiable:
        """By autograd for many parameters, and otherwise by differences: at once, if they cost little more."""
        if self.system.free.directions > FEW and not self.system.declared.algebraic:
            return self._taped(work, box)
        if self._is_smooth() and not self.eager.looping:
            expansion = self.expansion(work, box)
            if self._is_smooth():
                return Differentiable(expansion.loss, expansion.status, expansion.checked_gradient)
        loss, status = self.losses(work)
        return Differentiable(loss, status, lambda: self._later(work, box, loss))

    def _is_smooth(self) -> bool:
        """Whether lanes share their steps through a model that has no switch, and so share their errors too."""
        return not (self.eager.kinks or self.eager.jumps or self.uncompiled)

    def _noise(self, work: Work) -> float:
        return 1e-11 if self._is_smooth() else super()._noise(work)

    def _later(self, work: Work, box: Box, loss: Tensor) -> Tensor:
        """The gradient by differences, for which the model must be called again."""
        if not torch.allclose(self.losses(work)[0], loss, rtol=1e-6, atol=0, equal_nan=True):
            raise RuntimeError(
                "the model has changed between loss() and backward(), or is random. On the torch engine, call "
                "backward() on each loss before you change the model"
            )
        return (
            self.expansion(work, box).checked_gradient() if self._is_smooth() else self._patiently(work, box)
        )

    def _attainable(self, work: Work) -> Work:
        rtol = max(work.settings.rtol, FLOAT32_RTOL * self.eager.rounded)
        return work._replace(settings=work.settings._replace(rtol=rtol))

    def _taped(self, work: Work, box: Box) -> Differentiable:
        """Autograd is checked by differences: until it has passed, and always if something can mislead it."""
        with torch.enable_grad():
            theta = work.theta.detach().requires_grad_()
            loss, status = self.losses(work._replace(theta=theta))
            total, loss = loss.sum(), loss.detach()

        @cache
        def gradient() -> Tensor:
            try:
                slopes = torch.autograd.grad(total, theta)[0][:, : self.system.free.directions]
            except RuntimeError:  # such as a write in place that autograd cannot undo
                return self._later(work, box, loss)
            doubtful = self.eager.jumps or self.eager.escaped or self.uncompiled
            if doubtful or not self._confirmed or not slopes.isfinite().all():
                self._confirmed = self._confirms(work, box, slopes, loss)
            return slopes if self._confirmed else self._later(work, box, loss)

        return Differentiable(loss, status, gradient)

    def _confirms(self, work: Work, box: Box, slopes: Tensor, loss: Tensor) -> bool:
        """Whether the loss changes as the slopes say, along a random direction within each group of entries."""
        size, groups = slopes.shape[1], self._groups(slopes)
        direction = torch.from_numpy(arbitrary(size)).to(slopes)
        step = groups[:, None] * direction * self._steps(work, box)
        ends = work.theta.repeat(2, len(groups), 1, 1)
        ends[..., :size] = (ends[..., :size] + torch.stack([step, -step])).clamp(box.lower, box.upper)
        moved = work._replace(theta=ends.flatten(0, 2), job=work.job.repeat(2 * len(groups)))
        up, down = self.losses(moved)[0].view(2, len(groups), -1).sum(dim=2)
        parts = (slopes * (ends[0] - ends[1])[..., :size]).flatten(1)
        allowed = 0.02 * parts.norm(dim=1) + 10 * self._noise(work) * loss.abs().sum()
        return bool(((up - down - parts.sum(dim=1)).abs() <= allowed).all())

    def _groups(self, slopes: Tensor) -> Tensor:
        """``[groups, directions]`` masks: each parameter's entries, and apart from them all those with no slope.

        So a parameter that autograd misses is not hidden by a network beside it.
        """
        numbers = slopes.new_zeros(slopes.shape[1])
        for number, span in enumerate(self.system.free.spans):
            numbers[span] = 1 + number
        numbers[(slopes == 0).all(dim=0)] = 0
        return numbers == numbers.unique()[:, None]
