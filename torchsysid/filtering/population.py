"""Run a piece of the step on every particle of several candidates, in torch."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from torchsysid.core.batching import Batched
from torchsysid.core.calling import REJECTIONS, Calling
from torchsysid.filtering.drawing import Drawing
from torchsysid.filtering.foreign import varies
from torchsysid.filtering.step import Piece, Step


class Population:
    """The candidates with the local vectors ``local``, ``[P, entries]``, and their source of noise."""

    def __init__(self, step: Step, local: Tensor, seed: int) -> None:
        self.step, self.local = step, local
        self.generator = torch.Generator(local.device).manual_seed(seed)
        self._operations = 0

    def __call__(self, piece: Piece, row: tuple[Tensor, ...], *states: Tensor) -> tuple[Tensor, ...]:
        """The results of ``piece`` for ``states``, each ``[P, particles, ...]``.

        The last is a log weight. It is minus infinity for a particle that failed a check, or gave NaN.
        """
        zeros = self.local.new_zeros(states[0].shape[:2])

        def run() -> tuple[Tensor, ...]:
            return Batched(partial(self._candidate, piece, row))(self.local, zeros, *states)

        with torch.no_grad():
            *values, weight, valid = self._watched(run, piece.__name__) or run()
        valid = valid & ~weight.isnan()
        for value in values:
            valid &= value.reshape(*valid.shape, -1).isfinite().all(-1)
        return *values, torch.where(valid, weight, -math.inf)

    def uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self.generator, dtype=torch.float64, device=self.local.device)

    def _watched(self, run: Callable[[], tuple[Tensor, ...]], name: str) -> tuple[Tensor, ...] | None:
        """The results, or nothing if the model turns out to have noise that is not torch's."""
        step, noise = self.step, self.generator.get_state()
        results: list[tuple[Tensor, ...]] = []

        def again() -> None:
            self.generator.set_state(noise)
            results.append(run())

        def repeats_itself() -> bool:
            again()
            pairs = zip(results[0], results[-1], strict=True)
            return all(torch.allclose(*pair, rtol=1e-12, atol=0, equal_nan=True) for pair in pairs)

        step.foreign_noise = step.foreign_noise or step.foreign.used_by(again)
        # The number of operations tells the branches on ``t`` apart. Each is run again at its first use.
        if not step.foreign_noise and (name, self._operations) not in step.audited:
            step.audited.add((name, self._operations))
            step.foreign_noise = varies(repeats_itself)
        return None if step.foreign_noise else results[-1]

    def _candidate(
        self, piece: Piece, row: tuple[Tensor, ...], local: Tensor, *args: Tensor
    ) -> tuple[Tensor, ...]:
        # The parameters are not batched over particles, so what depends on them alone is computed once.
        step, stand_ins = self.step, self.step.free.stand_ins(local)

        def particle(zero: Tensor, *states: Tensor) -> tuple[Tensor, ...]:
            if step.foreign_noise:
                zero.item()  # vmap refuses this, and would give all particles the same noise
            try:
                with Calling(stand_ins, local.device, zero) as call, Drawing(self.generator) as drawing:
                    results = piece(*row, *states)
                self._operations = drawing.operations
            except REJECTIONS as error:
                step.rejection = repr(error)
                kept = states[:1] if piece in (step.start, step.move, step.guide) else ()
                return *kept, zero, zero != 0
            return *results, call.valid()

        return Batched(particle)(*args)
