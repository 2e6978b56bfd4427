"""The compiled engine."""

from __future__ import annotations

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from torchsysid.compiler.native import WIDTH
from torchsysid.compiler.trace import Form, Trace
from torchsysid.compiler.tracing import lock
from torchsysid.core.box import Box
from torchsysid.ode.adjoint.probe import arbitrary
from torchsysid.ode.adjoint.reverse import Cells
from torchsysid.ode.engine import GRADIENT_RTOL, STORED, Engine, Expansion, Work, flag_unless_finite
from torchsysid.ode.launch import launch
from torchsysid.ode.programs import Shape, programs_of
from torchsysid.ode.retries import with_regrowth, with_switch
from torchsysid.ode.system import System

#: From this many free entries on, spare lanes share a candidate's sensitivities, or a gradient is taken in reverse.
MANY = 12
#: The sensitivities in one lane that cost as much as the reverse sweep.
REVERSE_COST = 8
#: The most bytes for the tape of a reverse sweep.
TAPE = 2**28


class CompiledEngine(Engine):
    name = "compiled"
    slowness = 0

    def __init__(self, system: System, traces: list[Trace], measured: bool) -> None:
        super().__init__(system)
        free, declared = system.free, system.declared
        doses = tuple((state, system.first_dose + k) for k, state in enumerate(declared.impulses.values()))
        sizes = free.index.shape[1], free.directions
        shape = Shape(*sizes, system.degrees, declared.algebraic, doses, system.m * measured)
        self.programs = programs_of(tuple(map(Form.of, traces)), shape)
        constants = [value for trace in traces for value in trace.constants]
        self.constants = torch.tensor([*constants, 0.0], dtype=torch.float64, device=free.device)

    def _run(self, use: str, work: Work, rows: int = 0, parts: int = 1) -> tuple[Tensor, Tensor]:
        def attempt(lanes: Work, implicit: bool) -> tuple[Tensor, Tensor]:
            return launch(self.programs.get(use, implicit, parts), self.constants, *lanes, rows)

        algebraic = bool(self.system.declared.algebraic)
        return with_regrowth(lambda lanes: with_switch(attempt, lanes, algebraic), work, rows)

    def _has_spare_lanes(self, work: Work) -> bool:
        return len(work.theta) <= WIDTH // 2 and self.system.free.directions >= MANY

    def _dealt(self, use: str, work: Work, rows: int, values: int) -> tuple[Tensor, Tensor, Tensor]:
        """Give each candidate a whole vector of lanes, and deal its directions out among them.

        Returns the values ``[P, rows, values]``, their slopes ``[P, rows, directions, values]``, and the statuses.
        """
        count, number = len(work.theta), torch.arange(WIDTH).to(work.theta)
        theta = torch.cat([work.theta.repeat_interleave(WIDTH, dim=0), number.repeat(count)[:, None]], dim=1)
        out, status = self._run(
            use, work._replace(theta=theta, job=work.job.repeat_interleave(WIDTH)), rows, WIDTH
        )
        out = out.view(count, WIDTH, rows, -1, values)
        slopes = out[..., 1:, :].permute(0, 2, 3, 1, 4).flatten(2, 3)[:, :, : self.system.free.directions]
        return out[:, 0, :, 0], slopes, status.view(count, WIDTH).amax(dim=1)

    def rows(self, work: Work) -> tuple[Tensor, Tensor]:
        rows = work.longest()
        out, status = self._run("rows", work, rows)
        out = out.view(len(out), rows, sum(map(len, self.programs.row)))
        measured = self.programs.shape.measurements
        return out, flag_unless_finite(out[..., 0].sum(1), status) if measured else status

    def losses(self, work: Work) -> tuple[Tensor, Tensor]:
        out, status = self._run("loss", work)
        return out[:, 0], status

    def gradient(self, work: Work, box: Box) -> Tensor:
        if self.programs.equations.jumps:
            return super().gradient(work, box)
        # A step across a kink errs more in its gradient than its estimate says.
        if self.programs.equations.kinks:
            work = work.tighter(max(work.settings.rtol / 100, GRADIENT_RTOL))
        size = self.system.free.directions
        carried = size / WIDTH if self._has_spare_lanes(work) else size
        if size >= MANY and carried > REVERSE_COST and not self.system.declared.algebraic:
            return self._in_reverse(work, box)
        return self._from_sensitivities(work)

    def _in_reverse(self, work: Work, box: Box) -> Tensor:
        """On the CPU. Lanes that the explicit stepper cannot finish are left to ``_from_sensitivities``."""
        with lock:
            reverse = self.programs.reverse
        theta, job = work.theta.cpu().numpy(), work.job.cpu().numpy().astype(np.float64)
        # The error control takes the one sensitivity to be that for the first parameter.
        first = np.abs(theta[:, :1])
        tangents = (
            self._reach(work, box).cpu().numpy() * arbitrary(len(box.width)) / np.where(first > 0, first, 1)
        )
        theta, schedule = np.hstack([theta, tangents]), work.schedule.on_cpu
        cells = Cells(schedule, schedule.rows.numpy(), schedule.rows.shape[1], 0)

        def sweep(lanes: slice | np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            parts = self.constants.cpu().numpy(), theta[lanes], job[lanes], schedule, work.settings
            return reverse(*parts, cells, TAPE)[::2]

        slopes, status = sweep(slice(None))
        if (hard := status != 0).any():
            if not hard.all():
                slopes[~hard], status = sweep(~hard)
                hard |= status.any()
            slopes[hard] = self._from_sensitivities(work.take(torch.from_numpy(hard))).cpu().numpy()
        return torch.from_numpy(slopes).to(work.theta.device)

    def _from_sensitivities(self, work: Work) -> Tensor:
        if self._has_spare_lanes(work):
            _, slopes, status = self._dealt("gradient", work, 1, 1)
            return slopes[:, 0, :, 0].masked_fill(status[:, None] != 0, torch.nan)
        out, status = self._run("gradient", work)
        return out[:, 1:].masked_fill(status[:, None] != 0, torch.nan)

    def expansion(self, work: Work, box: Box) -> Expansion:
        if self.programs.equations.jumps:
            return super().expansion(work, box)
        size, width = self.system.free.directions, 1 + len(self.programs.row[1])
        if self._has_spare_lanes(work) and 0 < work.longest() * width * size < STORED:
            values, slopes, status = self._dealt("expansion", work, work.longest(), width)
            scaled = slopes[..., 1:].transpose(1, 2).flatten(2).cpu().numpy()
            products = torch.from_numpy(
                np.einsum("pik,pjk->pij", scaled, scaled)
            )  # on one thread, for equal bits
            return Expansion(values[..., 0].sum(1), slopes[..., 0].sum(1), products.to(slopes.device), status)
        out, status = self._run("expansion", work)
        curvature = out[:, _unpacking(size, out.device)].view(len(out), size, size)
        return Expansion(out[:, 0], out[:, 1 : 1 + size], curvature, status)


@lru_cache(64)
def _unpacking(size: int, device: torch.device) -> Tensor:
    """Where each entry of the symmetric matrix stands among a lane's sums."""
    axis = torch.arange(size, device=device)
    high, low = torch.maximum(axis[:, None], axis), torch.minimum(axis[:, None], axis)
    return (1 + size + high * (high + 1) // 2 + low).flatten()
