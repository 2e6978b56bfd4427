"""Fit again with one entry held, for a profile."""

from __future__ import annotations

import zlib
from typing import Any

import numpy as np
import torch

from torchsysid.estimation.hardening import COST, harden
from torchsysid.estimation.marquardt import descend
from torchsysid.estimation.problem import Problem
from torchsysid.estimation.stochastic.repeats import RUNS, Repeats
from torchsysid.estimation.surface import Surface
from torchsysid.estimation.uncertainty.fitted import Fitted
from torchsysid.ode.engine import STORED
from torchsysid.optim.gaussian_process.search import Search, Settings

#: A fit from near its optimum stops when a step promises less than about this much of chi-squared.
PRECISION = 1e-4


def tolerance_for(surface: Surface, loss: float) -> float:
    """``PRECISION`` as ``descend`` takes it, which for least squares allows for the solver's error."""
    count, energy = (float(part.sum()) for part in surface.sizes)
    share = (
        1.0 if surface.likelihood or not loss else loss / (loss + surface.objective.settings.rtol * energy)
    )
    return share * PRECISION / count


def polish(
    surface: Surface, points: np.ndarray, tolerance: float, **options: Any
) -> tuple[np.ndarray, np.ndarray]:
    """The ends and losses of local fits that start near an optimum."""
    if surface.edged:
        ends = harden(surface, points, tolerance=tolerance, **options)
    else:
        ends = descend(surface, points, tolerance=tolerance, damping=1e-7, iterations=200, **options)
    return ends.points, ends.losses


class Refitter:
    """``[K, n]`` starts and the ``[K]`` entries to hold -> ``[K, n]`` ends and ``[K]`` losses."""

    def __init__(self, fitted: Fitted, loss: float) -> None:
        self.fitted, self.loss = fitted, loss
        self.frozen = fitted.surface() if fitted.is_ode else None

    def __call__(self, starts: np.ndarray, entries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if self.frozen is None:
            ends, losses = zip(*map(self._noisily, starts, entries.tolist()), strict=True)
            return np.array(ends), np.array(losses)
        surface, point = self.frozen
        free = surface.objective.free
        index = free.index[:, : free.directions].cpu().numpy()
        ends, losses = starts.copy(), np.empty(len(starts))
        size = max(1, STORED // (index.size * free.directions))
        for first in range(0, len(starts), size):
            part = slice(first, first + size)
            points = np.repeat(point[None], len(starts[part]), axis=0)
            points[..., : free.directions] = starts[part][:, index]
            held = index == entries[part, None, None]
            points, losses[part] = polish(surface, points, tolerance_for(surface, self.loss), held=held)
            ends[part, index] = points[..., : free.directions]
        return ends, losses

    def resolution(self) -> float:
        """The least fall in the loss that is not the solver's error or the filter's noise."""
        if self.frozen is None:
            return 0.5 + self.fitted.noise
        surface = self.frozen[0]
        if surface.edged:
            return 5 * COST
        error, (count, energy) = 100 * surface.objective.settings.rtol, map(np.sum, surface.sizes)
        return float(error * (count if surface.likelihood else np.sqrt(self.loss * energy) + error * energy))

    def _noisily(self, start: np.ndarray, entry: int) -> tuple[np.ndarray, float]:
        """A short GPO search over the other entries, and then fresh filter runs at its estimate."""
        fitted, seed = self.fitted, zlib.crc32(start.tobytes())
        problem = Problem(fitted.problem().model, fitted.data, seed=seed, **fitted.options)
        theta = torch.from_numpy(start).to(fitted.theta.device)
        others = torch.tensor([k for k in range(len(theta)) if k != entry], device=theta.device)
        if size := len(others):
            box, generator = fitted.box[others], torch.Generator().manual_seed(seed)

            def whole(points: torch.Tensor, theta: torch.Tensor = theta) -> torch.Tensor:
                return theta.repeat(len(points), 1).index_copy(
                    1, others, box.from_unit(points.to(theta.device))
                )

            first, lower, upper = (box.to_unit(ends).cpu() for ends in (theta[others], box.lower, box.upper))
            settings = Settings(debias=True)
            search = Search.begin(first, lower, upper, settings, generator, 0.1)
            while len(search.losses) < 25 * size:
                search.tell(search.queue, problem.losses(whole(search.queue)).cpu(), settings, generator)
            theta = whole(search.estimate[None])[0]
        return theta.cpu().numpy(), Repeats(problem.losses(theta.expand(RUNS, -1)).cpu()).loss
