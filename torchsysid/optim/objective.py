"""One step's closure, seen as a function of points in the unit box."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from torchsysid.core.box import assign
from torchsysid.optim.space import Space

Closure = Callable[[], Any]


class NoLoss(Exception):
    """The closure returned ``None`` for every point, which is how Lightning skips a batch."""


class Objective:
    """Everything that an algorithm needs for one step. Its tensors are float64 on the CPU.

    Attributes:
        lower, upper: ``[n]`` limits in unit coordinates: 0 and 1, or infinite at an open end.
        start: ``[n]`` unit coordinates of the values that the model held when the step began.
        moved: whether something else changed those values since the last step.
        lr: ``[n]``, the current ``lr`` of each entry's group.
        generator: the only source of randomness, the same on all ranks.
        estimate: set it to the ``[n]`` unit coordinates that the model must hold after the step, even
            if the step then raises. Left at ``None``, the model keeps its values.
        evaluations: how many points were scored in this step.
        salvage: after an exception, the points and losses that the broken call had finished, if any.
    """

    def __init__(
        self,
        closure: Closure,
        space: Space,
        values: Tensor,
        *,
        moved: bool,
        lr: Tensor,
        generator: torch.Generator,
        distributed: bool,
    ) -> None:
        self.closure, self.space, self.distributed = closure, space, distributed
        self.moved, self.lr, self.generator = moved, lr, generator
        self.lower, self.upper = space.lower, space.upper
        self.device = space.tensors[0].device
        self.estimate: Tensor | None = None
        self.salvage: tuple[Tensor, Tensor] | None = None
        self.evaluations = 0
        self._values = values

    @property
    def start(self) -> Tensor:
        box = self.space.box
        return box.to_unit(self._values.clamp(box.lower, box.upper))

    def __call__(self, points: Tensor) -> Tensor:
        """``[P, n]`` unit coordinates -> ``[P]`` losses, summed over ranks. A failure is ``inf``."""
        values = self.space.box.from_unit(points).to(self.device)
        if self.distributed:
            values = from_first_rank(values, self.device)
        score = self._score
        losses = self._one_by_one(points, values) if score is None else self._together(score, values)
        if self.distributed:
            losses = _sum_over_ranks(losses, values)
        if losses is None:
            raise NoLoss
        self.evaluations += len(points)
        return _failures_to_inf(losses)

    @cached_property
    def _score(self) -> Callable[..., Tensor] | None:
        """A closure may prepare once for all the populations of a step."""
        prepare = getattr(self.closure, "for_one_step", None)
        return getattr(prepare() if prepare else self.closure, "score", None)

    def _together(self, score: Callable[..., Tensor], values: Tensor) -> Tensor:
        with torch.no_grad():
            losses = score(self.space.tensors, values)
        if losses.shape != (len(values),):
            raise ValueError(
                f"closure.score must return one loss for each of {len(values)} candidates, "
                f"not a tensor of shape {list(losses.shape)}"
            )
        return losses

    def _one_by_one(self, points: Tensor, values: Tensor) -> Tensor | None:
        losses = values.new_full((len(values),), math.inf)
        finished, answered = 0, False
        try:
            for row in values:
                assign(self.space.tensors, row)
                with torch.enable_grad():  # the closure may call backward()
                    loss = self.closure()
                if loss is not None:
                    losses[finished] = _scalar(loss)
                    answered = True
                finished += 1
        except BaseException:
            if answered and not self.distributed:
                self.evaluations += finished
                self.salvage = points[:finished], _failures_to_inf(losses[:finished])
            raise
        return losses if answered else None


def from_first_rank(tensor: Tensor, device: torch.device) -> Tensor:
    """Rank 0's ``tensor``. It travels on ``device``, since NCCL sends nothing from the CPU."""
    message = tensor.to(device, copy=True).contiguous()
    dist.broadcast(message, src=0)
    return message.to(tensor.device)


def _sum_over_ranks(losses: Tensor | None, values: Tensor) -> Tensor | None:
    """A rank that skipped its batch adds nothing. The last entry counts those that did not."""
    message = values.new_zeros(len(values) + 1)
    if losses is not None:
        message[:-1], message[-1] = losses, 1
    dist.all_reduce(message)
    return message[:-1] if message[-1] > 0 else None


def _failures_to_inf(losses: Tensor) -> Tensor:
    return losses.detach().to("cpu", torch.float64).nan_to_num(math.inf, math.inf, math.inf)


def _scalar(loss: Any) -> Tensor | float:
    if not isinstance(loss, Tensor):
        return float(loss)
    if loss.numel() != 1:
        raise ValueError(
            f"the closure must return one number, not a tensor of shape {list(loss.shape)}. "
            "Reduce it with .sum() or .mean()"
        )
    return loss.detach().reshape(())
