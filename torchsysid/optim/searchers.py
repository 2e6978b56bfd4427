"""What the searchers of a random search remember, and how their runs begin and end."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from torchsysid.optim.fold import MARGIN, Fold
from torchsysid.optim.ranking import extent, scaled, stretch, unit_shape

FEW_ENTRIES = 10
DEEPEST = 1e-6  # how close to a lower bound a run may be sent to begin, as a share of the box


@dataclass
class State:
    """The memory of S searchers. A run lasts from one restart to the next."""

    points: np.ndarray  # [S, n] the best point of all runs, in unit coordinates
    losses: np.ndarray  # [S] its loss on the latest data
    centre: np.ndarray  # [S, n] in the fold's free coordinates
    shape: np.ndarray  # [S, n, n] or [S, n], in strides
    path: np.ndarray  # [S, n] see Ranking.learn
    fresh: np.ndarray  # [S] whether the next generation only picks the place where a run begins
    leading: np.ndarray  # [S] whether this run found the best point
    lowest: np.ndarray  # [S] this run's lowest loss
    stalled: np.ndarray  # [S] generations since that fell
    misfits: np.ndarray  # [S] how many rough quadratics this run has met
    restarts: np.ndarray  # [S]
    previous: np.ndarray  # [S, n] the best point one generation ago
    memory: np.ndarray  # [S] over how many batches a move is spread
    hessian: np.ndarray  # [S, n, n] averaged over those batches; empty without quadratics
    unsettled: np.ndarray  # [] generations until the data count as fixed again
    generations: np.ndarray  # []

    @classmethod
    def first(cls, starts: np.ndarray, fold: Fold, quadratics: bool) -> State:
        searchers, n = starts.shape
        return cls(
            points=starts,
            losses=np.full(searchers, np.inf),
            centre=fold.inverse(starts),
            shape=np.stack([unit_shape(n)] * searchers),
            path=np.zeros_like(starts),
            fresh=np.ones(searchers, dtype=bool),
            leading=np.ones(searchers, dtype=bool),
            lowest=np.full(searchers, np.inf),
            stalled=np.zeros(searchers, dtype=int),
            misfits=np.zeros(searchers, dtype=int),
            restarts=np.zeros(searchers, dtype=int),
            previous=starts.copy(),
            memory=np.ones(searchers),
            hessian=np.zeros((searchers, n, n) if quadratics else 0),
            unsettled=np.array(0),
            generations=np.array(0),
        )


@dataclass
class Searchers:
    """Operations on a ``State``. ``who`` selects searchers, by index or by mask."""

    state: State
    fold: Fold
    stride: np.ndarray  # [n] the unit of the shapes
    generator: torch.Generator

    def draw(self, sampler: Callable[..., torch.Tensor], *size: int) -> np.ndarray:
        return sampler(size, generator=self.generator, dtype=torch.float64, device="cpu").numpy()

    def reach(self, who: np.ndarray, directions: np.ndarray) -> np.ndarray:
        """Where ``[who, P, n]`` directions lead, in free coordinates."""
        return self.state.centre[who, None] + self.stride * stretch(self.state.shape[who], directions)

    def keep(self, who: np.ndarray, points: np.ndarray, losses: np.ndarray) -> None:
        """Make these the best points of the indices ``who``, where they are better."""
        state = self.state
        better = losses < state.losses[who]
        who = who[better]
        state.points[who], state.losses[who], state.leading[who] = points[better], losses[better], True

    def reshape(self, who: np.ndarray, factors: np.ndarray) -> None:
        """Multiply shapes by ``factors`` on the right."""
        state = self.state
        state.shape[who] = state.shape[who] @ factors if factors.ndim == 3 else state.shape[who] * factors
        if state.unsettled and state.hessian.size:
            state.hessian[who] = factors.mT @ state.hessian[who] @ factors

    def begin(self, who: np.ndarray, points: np.ndarray) -> None:
        """Begin the runs of the mask ``who`` at their rows of ``points``."""
        if not who.any():
            return
        state, fold = self.state, self.fold
        centre = state.centre[who] = fold.inverse(points[who])
        # A point close to a bound has a small scale of its own, but many entries are slow to unlearn that.
        room = np.minimum(centre - fold.lower, fold.upper - centre) + MARGIN
        if points.shape[1] > FEW_ENTRIES:
            room[:] = np.inf
        size = np.minimum(1 / 3, np.maximum(room / 2, 1e-3) / self.stride)
        state.shape[who] = scaled(unit_shape(points.shape[1])[None], size)
        state.path[who], state.lowest[who], state.stalled[who], state.misfits[who] = 0, np.inf, 0, 0

    def recall(self) -> None:
        """The data have changed: forget the runs' losses, and bring everyone back to the best point."""
        state = self.state
        self.begin(~state.leading, state.points)
        state.leading[:], state.stalled[:], state.lowest[:], state.misfits[:] = True, 0, np.inf, 0

    def move_to(self, points: np.ndarray) -> None:
        """Go on from ``[S, n]`` points that were chosen elsewhere, in steps no shorter than that move."""
        state = self.state
        self.recall()
        distance, size = abs(points - state.points) / self.stride, extent(state.shape)
        state.shape = scaled(state.shape, np.maximum(distance.max(axis=1) / size.max(axis=1), 1)[:, None])
        state.points, state.centre = points.copy(), self.fold.inverse(points)
        state.losses[:], state.fresh[:] = np.inf, False

    def scatter(self, points: np.ndarray) -> None:
        """Replace each restarting searcher's ``[S, P, n]`` points, in three ways by turns.

        They are spread over the decades above the lower bound, uniform, or around the best point. An
        entry with an open end has only the last way, at a random distance.
        """
        state, fold, who = self.state, self.fold, self.state.fresh
        if not who.any():
            return
        size, turn = points[who].shape, state.restarts[who, None, None] % 3
        uniform = self.draw(torch.rand, *size)
        anywhere = fold.lower + (fold.upper - fold.lower) * np.where(turn == 1, DEEPEST**uniform, uniform)
        distance = np.where(fold.closed, 0.1, 0.3 * 10 ** self.draw(torch.rand, size[0], 1, 1))
        near = fold(fold.inverse(state.points[who, None]) + distance * self.draw(torch.randn, *size))
        points[who] = np.where(fold.closed & (turn > 0), anywhere, near)

    def sound(self, points: np.ndarray) -> None:
        """Spread first points over the decades above the lower bound, where the stride spans the box."""
        fold = self.fold
        deep = fold.lower + (fold.upper - fold.lower) * DEEPEST ** self.draw(torch.rand, *points.shape)
        np.copyto(points, deep, where=fold.closed & (self.stride >= 0.25))

    def review(
        self, winners: np.ndarray, best: np.ndarray, spread: np.ndarray, patience: float
    ) -> np.ndarray:
        """Close a generation, and return the mask of the runs that are over.

        Args:
            winners, best: each searcher's best point of this generation, and its loss.
            spread: how far its median loss lies above that.
            patience: how many generations a run may go without a lower loss.
        """
        state, fresh = self.state, self.state.fresh
        failed, nothing_yet = best == np.inf, state.losses == np.inf
        # Look wider on a plateau or while nothing has worked yet, and closer after a failed generation.
        growth = np.where(failed, 0.5 + 1.5 * nothing_yet, 1.0 + (spread == 0))
        # A network's spare weights, which hardly matter, hide from the ranks that the step is too long.
        growth[state.stalled >= 10] *= 0.96
        size = extent(state.shape) * self.stride
        widest = np.where(self.fold.closed, 0.5, np.maximum(abs(state.centre) / 4, self.stride + 0.5))
        state.shape = scaled(state.shape, np.minimum(growth[:, None], widest / size))
        state.stalled = np.where(best < state.lowest, 0, state.stalled + 1)
        state.lowest = np.minimum(state.lowest, best)
        if fresh.any():
            unbeaten = state.leading & (state.losses < best)
            self.begin(fresh, np.where(unbeaten[:, None], state.points, winners))
        if failed.any():
            state.centre[failed & state.leading] = self.fold.inverse(state.points[failed & state.leading])

        in_reach = best - (3 + winners.shape[1]) * spread < state.losses - 1e-6 * abs(best)
        hopeless = np.where(state.leading, nothing_yet, ~in_reach)
        converged = ~failed & ((spread <= 1e-11 * abs(best)) | (size.max(axis=1) < 1e-13))
        return np.where(fresh, failed & hopeless, hopeless | converged | (state.stalled > patience))
