"""Run a piece of the step on every particle of several candidates, in torch."""

from __future__ import annotations

import math
from functools import partial

import torch
from torch import Tensor

from torchsysid.core.batching import Batched
from torchsysid.core.calling import REJECTIONS, Calling
from torchsysid.filtering.drawing import Drawing
from torchsysid.filtering.step import Piece, Step


class Population:
    """The candidates with the local vectors ``local``, ``[P, entries]``, and their source of noise."""

    def __init__(self, step: Step, local: Tensor, seed: int) -> None:
        self.step, self.local = step, local
        self.generator = torch.Generator(local.device).manual_seed(seed)

    def __call__(self, piece: Piece, row: tuple[Tensor, ...], *states: Tensor) -> tuple[Tensor, ...]:
        """The results of ``piece`` for ``states``, each ``[P, particles, ...]``.

        The last is a log weight. It is minus infinity for a particle that failed a check, or gave NaN.
        """
        zeros = self.local.new_zeros(states[0].shape[:2])
        results: list[Tensor] = []

        def attempt() -> None:
            results[:] = Batched(partial(self._candidate, piece, row))(self.local, zeros, *states)

        with torch.no_grad():
            if self.step.foreign_noise or self.step.foreign.used_by(attempt):
                self.step.foreign_noise = True
                attempt()
        *values, weight, valid = results
        valid = valid & ~weight.isnan()
        for value in values:
            valid &= value.reshape(*valid.shape, -1).isfinite().all(-1)
        return *values, torch.where(valid, weight, -math.inf)

    def uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self.generator, dtype=torch.float64, device=self.local.device)

    def _candidate(
        self, piece: Piece, row: tuple[Tensor, ...], local: Tensor, *args: Tensor
    ) -> tuple[Tensor, ...]:
        # The parameters are not batched over particles, so what depends on them alone is computed once.
        step, stand_ins = self.step, self.step.free.stand_ins(local)

        def particle(zero: Tensor, *states: Tensor) -> tuple[Tensor, ...]:
            if step.foreign_noise:
                zero.item()  # vmap refuses this, and would give all particles the same noise
            try:
                with Calling(stand_ins, local.device, zero) as call, Drawing(self.generator):
                    results = piece(*row, *states)
            except REJECTIONS as error:
                step.rejection = repr(error)
                kept = states[:1] if piece in (step.start, step.move, step.guide) else ()
                return *kept, zero, zero != 0
            return *results, call.valid()

        return Batched(particle)(*args)
