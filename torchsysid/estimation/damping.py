"""One damped, bounded step of Levenberg-Marquardt, for many points at once.

Parameters that belong to one experiment are eliminated job by job, so a step costs in proportion to the experiments.
"""

from __future__ import annotations

import numpy as np

from torchsysid.core.box import VAST
from torchsysid.estimation.surface import Surface

#: The longest step of an entry on the log scale.
LOG_REACH = 2.5
#: A step stops this share of its way short of a bound, until that bound has been in the way a few times.
SHORT_OF_BOUND = 0.1


class Stepper:
    """Makes damped steps inside the bounds, in the logarithm of the entries that are on that scale."""

    def __init__(self, surface: Surface, own: np.ndarray) -> None:
        self.lower, self.upper, self.log, self.width = surface.limits
        self.low, self.high = (np.where(self.log, np.log(end), end) for end in (self.lower, self.upper))
        self.own, self.shared = np.flatnonzero(own), np.flatnonzero(~own)
        self.small = np.where(self.width > VAST, 1.0, 0.01 * self.width)
        self.identity = np.eye(len(own))

    def __call__(
        self,
        points: np.ndarray,
        gradient: np.ndarray,
        curvature: np.ndarray,
        damping: np.ndarray,
        held: np.ndarray,
        blocked: np.ndarray,
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The trial points, the fall in the loss that each promises, and where a bound was in the way."""
        size = len(self.identity)
        if not len(self.own) and gradient.shape[1] > 1:
            gradient, curvature = gradient.sum(axis=1, keepdims=True), curvature.sum(axis=1, keepdims=True)
        values, held, blocked = (part[:, : gradient.shape[1], :size] for part in (points, held, blocked))
        z = np.where(self.log, np.log(values), values)

        # In these units a move of 1 is large for any entry, and the curvature is at most 1.
        unit = np.where(self.log, 1.0, np.minimum(self.width, np.abs(values) + self.small))
        stretch = np.where(self.log, values, 1.0) * unit
        gradient, curvature = gradient * stretch, curvature * stretch[..., None] * stretch[..., None, :]
        diagonal, pull = self._summed(curvature.diagonal(axis1=2, axis2=3)), self._summed(gradient)
        held = held | ((values <= self.lower) & (pull > 0)) | ((values >= self.upper) & (pull < 0))
        typical = np.median(np.where(held, 0.0, diagonal), axis=2, keepdims=True).mean(axis=1, keepdims=True)
        stiffness = (
            damping[:, None, None] * (diagonal + typical + 1e-10 * diagonal.max(axis=(1, 2), keepdims=True))
            + 1e-300
        )

        keep = np.where(blocked < 2, 1 - SHORT_OF_BOUND, 1.0)
        room_below, room_above = keep * (self.low - z), keep * (self.high - z)
        least = np.where(self.log, np.maximum(room_below, -LOG_REACH), room_below) / unit
        most = np.where(self.log, np.minimum(room_above, LOG_REACH), room_above) / unit
        step = np.zeros_like(gradient)
        # An entry that would leave its room stays at the edge, and the rest are solved again.
        for _ in range(3):
            step = self._solve(gradient, curvature, stiffness, held, step)
            outside = (step < least) | (step > most)
            step, held = np.clip(step, least, most), held | outside
            if not outside.any():
                break
        promised = -(step * (gradient + 0.5 * (curvature @ step[..., None])[..., 0])).sum(axis=(1, 2))

        at_low, at_high = (step <= room_below / unit) & (step < 0), (step >= room_above / unit) & (step > 0)
        moved = np.where(self.log, values * np.exp(step), values + step * unit)
        moved = np.where(at_low & (keep == 1), self.lower, np.where(at_high & (keep == 1), self.upper, moved))
        trials = points.copy()
        trials[..., :size] = np.clip(np.where(np.isfinite(moved), moved, values), self.lower, self.upper)
        return trials, promised, at_low | at_high

    def _summed(self, values: np.ndarray) -> np.ndarray:
        """With each shared entry summed over the jobs."""
        if values.shape[1] == 1:
            return values
        result = values.copy()
        result[..., self.shared] = values[..., self.shared].sum(axis=1, keepdims=True)
        return result

    def _solve(
        self,
        gradient: np.ndarray,
        curvature: np.ndarray,
        stiffness: np.ndarray,
        held: np.ndarray,
        step: np.ndarray,
    ) -> np.ndarray:
        """The damped step, in which the held entries move as they do in ``step``."""
        fixed, free = np.where(held, step, 0.0), ~held
        right = -(gradient + (curvature @ fixed[..., None])[..., 0]) * free
        added = np.where(held, 1.0, stiffness)
        added[..., self.shared] /= gradient.shape[1]
        matrix = curvature * (free[..., None] & free[..., None, :]) + added[..., None] * self.identity
        if not len(self.own):
            return fixed + _solved(matrix, right[..., None])[..., 0]
        own, shared = self.own, self.shared
        coupling = matrix[..., own[:, None], shared]
        parts = _solved(
            matrix[..., own[:, None], own], np.concatenate([right[..., own, None], coupling], axis=3)
        )
        reduced = np.concatenate([right[..., shared, None], matrix[..., shared[:, None], shared]], axis=3)
        reduced = (reduced - coupling.swapaxes(2, 3) @ parts).sum(axis=1, keepdims=True)
        common = _solved(reduced[..., 1:], reduced[..., :1])
        fixed[..., shared] += common[..., 0]
        fixed[..., own] += (parts[..., :1] - parts[..., 1:] @ common)[..., 0]
        return fixed


def _solved(matrix: np.ndarray, right: np.ndarray) -> np.ndarray:
    try:
        return np.linalg.solve(matrix, right)
    except np.linalg.LinAlgError:
        # One start's matrix is singular to rounding, which must not stop the others.
        return np.linalg.pinv(np.nan_to_num(matrix), hermitian=True) @ right
