"""Adaptive random search: many searchers side by side, each learning its own shape."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from torchsysid.optim.fold import Fold
from torchsysid.optim.quadratic import Quadratic, coefficients
from torchsysid.optim.ranking import ranking_for
from torchsysid.optim.searchers import Searchers, State

Score = Callable[[Tensor], Tensor]

LARGEST_QUADRATIC = 10  # entries. Beyond that, a generation that determines a quadratic costs too much
SAME_LOSS = 1e-3  # a rescored loss within this share of the old one means that the data are the same


def default_directions(n: int) -> int:
    """Enough to fit a quadratic where that pays, and otherwise the few that ranking needs."""
    return int(1.3 * coefficients(n)) + 6 if n <= LARGEST_QUADRATIC else 4 + int(3 * math.log(n))


class Search:
    """S independent searchers in the unit box, scored together.

    In a generation each searcher tries random directions, stretched by its shape. Where there are
    enough directions and a quadratic fits their losses, it also tries longer moves toward that
    quadratic's minimum. Otherwise it learns from their ranks alone. A searcher that has converged,
    stalled or lost hope of beating its own best starts again elsewhere.

    On changing mini-batches, a move that the next batch does not confirm makes later moves shorter, so
    the point settles where the batches agree. Nobody restarts then: one batch cannot judge two minima.

    Args:
        starts: ``[S, n]`` unit coordinates. ``score`` gets its points on their device.
        lower, upper: ``[n]`` unit limits, which may be infinite.
        step: the first standard deviation of the moves, a number or ``[n]``.
        directions: tried by each searcher in a generation; by default ``default_directions(n)``.
        generator: on the CPU, where all the arithmetic is done.
        restart: whether a searcher whose run is over begins another.
        survey: whether to pick the place where a run begins from three generations' worth of points.
            It makes up for being a lone searcher.
        state: from ``saved()``, to go on from there instead of ``starts``.
    """

    def __init__(
        self,
        starts: Tensor,
        lower: Tensor,
        upper: Tensor,
        *,
        step: float | Tensor,
        directions: int | None = None,
        generator: torch.Generator,
        restart: bool = True,
        survey: bool = False,
        state: dict[str, Tensor] | None = None,
    ) -> None:
        searchers, n = starts.shape
        self.device, self.restart, self.survey = starts.device, restart, survey
        self.directions = default_directions(n) if directions is None else directions
        self.fits = n <= 2 * LARGEST_QUADRATIC and self.directions >= coefficients(n) + 3
        self.ranking = ranking_for(n, self.directions)
        self.fold = Fold(_array(lower), _array(upper))
        stride = np.maximum(_array(step) if isinstance(step, Tensor) else np.full(n, step), 1e-100)
        self.rows = np.arange(searchers)
        if state is None:
            self.state = State.first(self._inside(starts), self.fold, self.fits)
        else:
            self.state = State(**{name: value.numpy().copy() for name, value in state.items()})
        self.searchers = Searchers(self.state, self.fold, stride, generator)

    @property
    def points(self) -> Tensor:
        """``[S, n]``: each searcher's best point."""
        return torch.from_numpy(self.state.points.copy()).to(self.device)

    @property
    def losses(self) -> Tensor:
        """``[S]``: their losses on the data of the last step."""
        return torch.from_numpy(self.state.losses.copy()).to(self.device)

    def saved(self) -> dict[str, Tensor]:
        """The state as tensors, which share its memory."""
        return {name: torch.from_numpy(value) for name, value in vars(self.state).items()}

    def step(self, score: Score, rescore: bool = False) -> None:
        """One generation. It calls ``score``, ``[P, n] -> [P]`` with ``inf`` for a failure, once or twice.

        With ``rescore``, ``score`` may be on a new mini-batch, so no earlier loss is trusted.
        """
        state, searchers, rows = self.state, self.searchers, self.rows
        score = np.errstate(**np.geterr())(score)  # failures are ordinary here, but not in the caller's code
        count = self.directions * (3 if self.survey and state.fresh.all() else 1)
        directions = searchers.draw(torch.randn, len(rows), count, state.centre.shape[1])
        with np.errstate(all="ignore"):
            points = self.fold(searchers.reach(rows, directions))
            if state.generations:
                searchers.scatter(points)
            elif self.survey:
                searchers.sound(points[:, : count // 2])
            known = [state.points] if rescore or not state.generations else []
            if rescore and state.unsettled:
                known += [state.previous, self.fold(state.centre)]
            losses = self._score(score, np.concatenate([*(k[:, None] for k in known), points], axis=1))
            self._judge_data(known, losses)
            losses = losses[:, len(known) :]
            order = losses.argsort(axis=1, kind="stable")
            directions, losses = directions[rows[:, None], order], losses[rows[:, None], order]
            winners, best = points[rows, order[:, 0]], losses[:, 0]
            spread = losses[:, count // 2] - best
            self._keep_winners(rows, winners, best)
            by_rank = ~state.fresh
            if self.fits:
                by_rank[self._follow_quadratics(score, directions, losses, spread)] = False
            if by_rank.any():
                self._follow_ranks(rows[by_rank], directions[by_rank])
            over = searchers.review(winners, best, spread, 15 + 30 * winners.shape[1] / self.directions)
        state.fresh = over & (self.restart and not state.unsettled)
        state.leading &= ~state.fresh
        state.restarts += state.fresh
        if state.unsettled:
            searchers.recall()

    def move_to(self, points: Tensor) -> None:
        """Go on from ``[S, n]`` points that were chosen elsewhere. The next step must rescore."""
        self.searchers.move_to(self._inside(points))

    def _inside(self, points: Tensor) -> np.ndarray:
        return np.clip(_array(points), self.fold.lower, self.fold.upper)

    def _judge_data(self, known: list[np.ndarray], losses: np.ndarray) -> None:
        """Take in the losses of the ``known`` points: the best, and on mini-batches its rivals."""
        state = self.state
        if known:
            old, new = state.losses, losses[:, 0].copy()
            if state.generations and not ((old == new) | (abs(old - new) < SAME_LOSS * abs(new))).all():
                state.unsettled[()] = 4
            state.losses = new
        state.previous = state.points.copy()
        state.generations += 1
        if len(known) > 1:
            # Did the last move hold on data that did not choose it?
            worse = np.sign(np.nan_to_num(losses[:, 0] - losses[:, 1]))
            state.memory = np.maximum(state.memory + np.where(worse < 0, -0.7, worse), 1)
            self.searchers.keep(self.rows, known[2], losses[:, 2])
        if state.unsettled:
            state.unsettled -= 1
            state.memory = np.where(state.unsettled, state.memory, 1.0)

    def _keep_winners(self, who: np.ndarray, points: np.ndarray, losses: np.ndarray) -> None:
        """Where batches disagree, a winner owes its place to luck, and only the centre may take over."""
        if self.state.unsettled:
            trusted = (self.state.memory[who] == 1) | np.isinf(self.state.losses[who])
            losses = np.where(trusted, losses, np.inf)
        self.searchers.keep(who, points, losses)

    def _follow_quadratics(
        self, score: Score, directions: np.ndarray, losses: np.ndarray, spread: np.ndarray
    ) -> np.ndarray:
        """Move the searchers whose losses a quadratic describes and predicts, and return them."""
        state = self.state
        who = ((spread > 1e-200) & (spread < 1e200) & ~state.fresh).nonzero()[0]
        if not len(who):
            return who
        best, spread = losses[who, 0], spread[who]
        quadratic = Quadratic.through(directions[who], losses[who] - best[:, None], spread)
        gain = 1 / state.memory[who, None, None]
        if state.unsettled:  # one small batch leaves some directions flat
            state.hessian[who] += gain * (quadratic.hessian - state.hessian[who])
            quadratic = quadratic._replace(hessian=state.hessian[who])
        moves, factors = quadratic.proposals()
        centres = self.searchers.reach(who, gain * moves)
        points = self.fold(centres)
        found = self._score(score, points)
        chosen = np.arange(len(who)), found.argmin(axis=1)
        self._keep_winners(who, points[chosen], found[chosen])
        # At a kink, quadratics stay rough and shrink the search too soon. Ranks do better there.
        roughness = quadratic.error / spread
        state.misfits[who] += roughness > 0.02
        tolerated = np.where(state.misfits[who] < 4 * directions.shape[2] + 4, 0.5, 1e-3)
        good = (roughness < tolerated) & (found[chosen] < best + 5 * spread)
        who = who[good]
        state.centre[who], state.path[who] = centres[chosen][good], 0
        self.searchers.reshape(who, factors[chosen][good])
        return who

    def _follow_ranks(self, who: np.ndarray, ranked: np.ndarray) -> None:
        state = self.state
        direction, factors, state.path[who] = self.ranking.learn(ranked, state.path[who])
        state.centre[who] = self.searchers.reach(who, (direction / state.memory[who, None])[:, None])[:, 0]
        self.searchers.reshape(who, factors)

    def _score(self, score: Score, points: np.ndarray) -> np.ndarray:
        losses = _array(score(torch.from_numpy(points.reshape(-1, points.shape[2])).to(self.device)))
        return np.where(np.isfinite(losses), losses, np.inf).reshape(points.shape[:2])


def _array(tensor: Tensor) -> np.ndarray:
    return tensor.numpy(force=True).astype(np.float64, copy=False)
