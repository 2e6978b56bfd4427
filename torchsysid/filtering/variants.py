"""Steps whose particles carry more than the state, so that a filter's engines can do other work."""

from __future__ import annotations

import torch
from torch import Tensor

from torchsysid.filtering.step import Piece, Step


class Simulating(Step):
    """A particle is the flat state followed by a random measurement of it. Nothing is weighed."""

    def blank(self) -> Tensor:
        return torch.zeros(self.shape.numel() + len(self.declared.outputs), dtype=torch.float64, device="cpu")

    def pieces(self) -> dict[str, Piece]:
        return {"start": self.start, "move": self.move}

    def start(self, t: Tensor, y: Tensor, u: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        return self._measured(t, y, u, super().start(t, y, u, x)[0])

    def move(self, t: Tensor, y: Tensor, u: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        state = x[: self.shape.numel()].reshape(self.shape).to(self.dtype)
        return self._measured(t, y, u, super().move(t, y, u, state)[0])

    def _measured(self, t: Tensor, y: Tensor, u: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        measurement, weight = self.measure(t, y, u, state)
        return torch.cat([state.double().reshape(-1), measurement]), weight


class Linking(Step):
    """A particle is a state and the one that follows it, and is weighed by the transition's density."""

    def blank(self) -> Tensor:
        return torch.stack([super().blank()] * 2)

    def pieces(self) -> dict[str, Piece]:
        return {"weigh": self._link}

    def _link(self, t: Tensor, y: Tensor, u: Tensor, x: Tensor) -> tuple[Tensor]:
        return self.density(t, y, u, x[0], x[1])
