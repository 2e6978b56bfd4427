"""What both engines are asked for, and what they give back."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import Tensor

#: How much a run keeps: the likelihood alone, also a summary of each row, or also every particle.
LIKELIHOOD, ROWS, HISTORY = range(3)


class Request(NamedTuple):
    """One filter for each of P candidates and each of E experiments.

    Attributes:
        local: ``[P, E, entries]``, the parameters that each filter sees.
        experiments: ``[E]``, their numbers.
        keys: ``[P, E]``, the seed of each filter.
        apart: whether a filter's noise must not depend on the others. The torch engine then loops.
    """

    local: Tensor
    experiments: np.ndarray
    keys: np.ndarray
    particles: int
    resample_below: float
    keep: int
    apart: bool


@dataclass
class Runs:
    """The results. Rows follow each other by experiment, as requested, and are NaN once a filter has failed.

    Attributes:
        log_likelihood: ``[P, E]``, minus infinity for a filter that failed.
        failed_at: ``[P, E]``, the row of its experiment at which a filter failed, or -1.
        summary: ``[P, rows, 2 + state entries]``: the row's log-likelihood, the sample size, the mean.
        history: ``[P, rows, 2 + state entries, particles]``: the log weight up to a constant, the parent's
            number in the row before, the state.
    """

    log_likelihood: Tensor
    failed_at: Tensor
    summary: Tensor
    history: Tensor

    @classmethod
    def blank(cls, request: Request, offsets: np.ndarray, entries: int) -> Runs:
        """Room for the results. What is not kept has no rows."""
        like, count = request.local, len(request.local)
        rows = int(np.diff(offsets)[request.experiments].sum())
        return cls(
            like.new_zeros(like.shape[:2]),
            like.new_full(like.shape[:2], -1),
            like.new_full((count, rows * (request.keep >= ROWS), 2 + entries), np.nan),
            like.new_full((count, rows * (request.keep >= HISTORY), 2 + entries, request.particles), np.nan),
        )
