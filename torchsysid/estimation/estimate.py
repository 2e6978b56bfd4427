"""What a fit found, with its standard errors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from torchsysid.estimation.report import table
from torchsysid.estimation.uncertainty import information
from torchsysid.estimation.uncertainty.fitted import Fitted


@dataclass(eq=False, repr=False)
class Estimate:
    """The numbers of a fit. They stay as they are when the model is changed or fitted again.

    Attributes:
        names: the free entries, such as ``"growth"`` and ``"x0[1]"``.
        params: attribute name -> estimate.
        loss: the sum of squares, or the negative log-likelihood.
        converged, message: whether the fit ended at an optimum, and why it ended.
        history: ``(evaluations, loss)`` at each improvement.
        final_losses: where the independent starts ended, sorted. ``agreed`` of them reached the best.
        details: what only the method that ran knows.
    """

    fitted: Fitted
    names: list[str]
    params: dict[str, Tensor]
    loss: float
    converged: bool
    message: str
    evaluations: int
    history: list[tuple[int, float]]
    final_losses: list[float]
    agreed: int
    details: dict[str, Any] = field(default_factory=dict)

    def to_frame(self, level: float = 0.95) -> pd.DataFrame:
        """A row for each free entry: estimate, stderr, the interval from lower to upper, and a note."""
        return table.parameter_frame(self, level)

    @property
    def model_name(self) -> str:
        return type(self.fitted.models[0]).__name__

    @property
    def engine(self) -> str:
        """``"compiled"`` or ``"torch"``."""
        return str(self.fitted.options["engine"])

    @property
    def particles(self) -> int | None:
        """How many a ``StateSpace`` fit ended with. It adds more where the filter is too noisy."""
        return None if self.fitted.is_ode else int(self.fitted.options["particles"])

    @cached_property
    def information(self) -> information.Information:
        """The curvature of the loss at the estimate, from which the standard errors come."""
        if self.fitted.is_ode:
            return information.of_ode(self.fitted, self.loss)
        return information.of_state_space(self.fitted, self.details)

    @property
    def stderr(self) -> dict[str, Tensor]:
        """Like ``params``. Infinite where the data cannot determine an entry, and NaN on a bound."""
        return self.split(self.information.covariance.stderr)

    def split(self, whole: np.ndarray) -> dict[str, Tensor]:
        """``[..., entries]`` -> attribute name -> ``[..., *shape]``."""
        parts = torch.tensor(whole).split([value.numel() for value in self.params.values()], dim=-1)
        return {
            name: part.reshape(whole.shape[:-1] + value.shape).to(value.device)
            for (name, value), part in zip(self.params.items(), parts, strict=True)
        }

    @property
    def covariance(self) -> pd.DataFrame:
        """Between all the free entries, NaN for those without a standard error."""
        covariance, entries = self.information.covariance, np.arange(len(self.names))
        known = np.isfinite(covariance.stderr)
        matrix = np.where(known[:, None] & known, covariance.among(entries, entries), np.nan)
        return pd.DataFrame(matrix, index=self.names, columns=self.names)

    @property
    def correlation(self) -> pd.DataFrame:
        stderr = self.information.covariance.stderr
        return (self.covariance / stderr).div(stderr, axis=0)

    @property
    def on_bound(self) -> list[str]:
        """The entries that lie on a bound."""
        return [self.names[k] for k in np.flatnonzero(self.information.covariance.on_bound)]

    @property
    def unidentifiable(self) -> list[list[str]]:
        """Each set of entries that can change together without changing the fit."""
        return [[self.names[k] for k in entries] for entries in self.information.covariance.combinations()]

    @property
    def log_likelihood(self) -> float:
        """For least squares, that of normal errors."""
        return self.information.log_likelihood(self.loss) if self.fitted.is_ode else -self.loss

    @property
    def log_likelihood_error(self) -> float:
        """The Monte Carlo error of a particle filter's log-likelihood, and otherwise 0."""
        return 0.0 if self.fitted.is_ode else float(self.details.get("loss_error", math.nan))

    @property
    def aic(self) -> float:
        """Akaike's criterion. A variance that least squares estimates counts as a parameter."""
        return 2 * self._size - 2 * self.log_likelihood

    @property
    def bic(self) -> float:
        """Schwarz's criterion."""
        return math.log(self.information.count) * self._size - 2 * self.log_likelihood

    @property
    def _size(self) -> int:
        return len(self.names) + math.isfinite(self.information.dof)

    def entries(self, names: str | Sequence[str] | None = None) -> list[int]:
        """The positions in ``names`` of these entries, or of all the entries of these attributes."""
        if names is None:
            return list(range(len(self.names)))
        found = []
        for name in [names] if isinstance(names, str) else names:
            matching = [k for k, entry in enumerate(self.names) if name in (entry, entry.partition("[")[0])]
            if not matching:
                raise ValueError(
                    f"{name!r} is not a free parameter. These are: {table.listed(self.names, 40)}"
                )
            found += matching
        return list(dict.fromkeys(found))

    def entry(self, name: str) -> int:
        """The position in ``names`` of one entry."""
        first, *others = self.entries(name)
        if others:
            raise ValueError(f"{name!r} has several entries. Name one, such as {self.names[first]!r}")
        return first
