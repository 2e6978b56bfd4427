"""Invert an information matrix that may be singular, in time linear in the number of experiments."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

#: With the information scaled to a unit diagonal, a smaller eigenvalue is rounding and solver error.
FLAT = 1e-10


def roots(blocks: np.ndarray, own: np.ndarray, held: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Square roots of the inverse of the sum of the jobs' ``[J, D, D]`` information, and of its flat part.

    Entries that are ``own``, ``[D]``, are separate in each job. Those ``held``, ``[J, D]``, are left out.
    A draw of job j's entries is ``root[j] @ z``, where z is standard normal, and likewise separate or shared.
    The flat directions are scaled as if their eigenvalue were ``FLAT``.
    """
    mine, shared = np.flatnonzero(own), np.flatnonzero(~own)
    diagonal = blocks.diagonal(axis1=1, axis2=2).copy()
    diagonal[:, shared] = diagonal[:, shared].sum(axis=0)
    scale = np.where(held, 0.0, np.where(diagonal > 0, diagonal, 1.0) ** -0.5)
    matrix = blocks * scale[:, :, None] * scale[:, None, :]
    apart = len(own) + 1  # above any eigenvalue of the rest, so that held entries mix with none of them
    matrix += apart * np.eye(len(own)) * (held / np.where(own, 1, len(blocks)))[:, None, :]

    inner = _split(matrix[:, mine[:, None], mine], apart)
    coupling = matrix[:, mine[:, None], shared]
    follow = inner[0] @ (inner[0].mT @ coupling)  # how a job's own entries make up for the shared ones
    outer = _split((matrix[:, shared[:, None], shared] - coupling.mT @ follow).sum(axis=0), apart)
    result = np.zeros((2, *blocks.shape))
    for part, separate, common in zip(result, inner, outer, strict=True):
        part[:, mine[:, None], mine] = separate
        part[:, mine[:, None], shared] = -follow @ common
        part[:, shared[:, None], shared] = common
    root, flat = result * scale[:, :, None]
    return root, flat


def count_columns(root: np.ndarray, own: np.ndarray) -> int:
    """How many independent directions a root from ``roots`` has."""
    used = np.asarray(root.any(axis=1))
    return int(used[:, own].sum() + used[:, ~own].any(axis=0).sum())


def _split(matrix: np.ndarray, apart: float) -> tuple[np.ndarray, np.ndarray]:
    values, vectors = np.linalg.eigh(matrix)
    values = values[..., None, :]
    scaled = vectors / np.sqrt(np.maximum(values, FLAT))
    return scaled * ((values > FLAT) & (values < apart - 0.5)), scaled * (values <= FLAT)


def squares(rows: np.ndarray) -> np.ndarray:
    return np.square(rows).sum(axis=-1)


@dataclass(frozen=True)
class Covariance:
    """The covariance of the ``n`` free entries, in factors.

    Attributes:
        root, flat: ``[n, D]``, each entry's row of what ``roots`` gives. ``root`` holds those on a bound.
        own: ``[D]``, the columns that are separate in each group.
        group: ``[n]``, the experiment that an entry belongs to, or -1.
        on_bound, undetermined: ``[n]`` masks of the entries that have no ordinary standard error.
    """

    root: np.ndarray
    flat: np.ndarray
    own: np.ndarray
    group: np.ndarray
    on_bound: np.ndarray
    undetermined: np.ndarray

    @property
    def stderr(self) -> np.ndarray:
        """``[n]``: infinite for an entry that the data cannot determine, and NaN for one on its bound."""
        return np.where(self.undetermined, np.inf, np.where(self.on_bound, np.nan, squares(self.root) ** 0.5))

    def among(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """The covariances between two sets of entries. They mean nothing without a standard error."""
        first, second, own = self.root[rows], self.root[columns], self.own
        together = self.group[rows, None] == self.group[columns]
        return first[:, ~own] @ second[:, ~own].T + together * (first[:, own] @ second[:, own].T)

    def draws(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """``[count, n]`` normal deviations from the estimate."""
        z = rng.standard_normal((count, self.group.max() + 2, len(self.own)))
        z[..., ~self.own] = z[:, :1, ~self.own]
        return (z[:, self.group] * self.root).sum(axis=-1)

    def combinations(self) -> list[list[int]]:
        """The undetermined entries, in sets that can move together without changing the fit."""
        entries = np.flatnonzero(self.undetermined)
        direction = self.flat[entries] / np.sqrt(squares(self.flat[entries]))[:, None]
        sets: list[list[int]] = []
        left = np.ones(len(entries), dtype=bool)
        while left.any():
            reached = [int(left.argmax())]
            left[reached] = False
            for k in reached:  # which grows
                weights = np.where(self.own, self.group[entries, None] == self.group[entries[k]], True)
                linked = np.flatnonzero(left & (np.abs((direction * weights) @ direction[k]) > 1e-3))
                left[linked] = False
                reached += linked.tolist()
            sets.append(sorted(entries[reached].tolist()))
        return sets
