"""The draws of ``sample_posterior``, and how far they can be trusted."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from torch import Tensor

from torchsysid.estimation.posterior.sampler import diagnose
from torchsysid.estimation.problem import Problem
from torchsysid.models.ode import ODE

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

_MOST_R_HAT = 1.05
_MOST_PLOTTED = 10


@dataclass(frozen=True, repr=False, eq=False)
class Posterior:
    """Draws in physical units. ``print`` it for a summary.

    Attributes:
        names: the free entries, such as ``"growth"`` and ``"x0[1]"``.
        values: ``[chain, draw, entry]``.
        samples: attribute name -> ``[chain, draw, ...]``.
        r_hat, ess: attribute name -> the rank-normalised split R-hat and the bulk effective sample size.
        acceptance: the share of proposals that were accepted.
        thin: the steps taken for each draw.
        particles: those that the filter used, or ``None`` for an ODE model.
    """

    names: list[str]
    values: Tensor
    samples: dict[str, Tensor]
    r_hat: dict[str, Tensor]
    ess: dict[str, Tensor]
    acceptance: float
    thin: int
    particles: int | None

    @classmethod
    def of(cls, problem: Problem, values: Tensor, acceptance: float, thin: int) -> Posterior:
        samples, r_hat, ess = map(problem.free.split, (values, *diagnose(values.cpu())))
        particles = None if isinstance(problem.model, ODE) else int(problem.filter.particles)
        return cls(problem.names, values, samples, r_hat, ess, acceptance, thin, particles)

    @property
    def converged(self) -> bool:
        """Whether the chains agree: every R-hat is at most 1.05."""
        return bool(_flat(self.r_hat).max() <= _MOST_R_HAT)

    @property
    def message(self) -> str:
        """The verdict on the chains, in words."""
        r_hat = _flat(self.r_hat)
        if self.converged:
            return f"the chains agree (R-hat at most {r_hat.max():.3f})"
        return (
            f"the chains do not agree on {self.names[r_hat.argmax()]} (R-hat {r_hat.max():.2f}), so the "
            "draws cannot be trusted. Ask for more, or give a prior to what the data do not determine"
        )

    def to_frame(self) -> pd.DataFrame:
        """For each entry the mean, the standard deviation, three quantiles, R-hat and the sample size."""
        import pandas as pd

        pooled = self.values.flatten(0, 1).cpu().numpy()
        quantiles = {f"{q:g}%": np.percentile(pooled, q, axis=0) for q in (2.5, 50, 97.5)}
        columns = {"mean": pooled.mean(0), "sd": pooled.std(0), **quantiles}
        return pd.DataFrame({**columns, "r_hat": _flat(self.r_hat), "ess": _flat(self.ess)}, index=self.names)

    def plot(self, names: Sequence[str] | None = None) -> Figure:
        """Histograms and pairs of these entries or attributes, by default the first ten entries."""
        from torchsysid.estimation.posterior.plot import plot_pairs

        chosen = list(range(len(self.names)))[:_MOST_PLOTTED] if names is None else []
        for name in [names] if isinstance(names, str) else names or ():
            if name not in self.names and name not in self.samples:
                raise ValueError(f"there is no free parameter {name!r}. Choose from {self.names}")
            chosen += [k for k, entry in enumerate(self.names) if name in (entry, entry.partition("[")[0])]
        return plot_pairs([self.names[k] for k in chosen], self.values[..., chosen].cpu().numpy())

    def __repr__(self) -> str:
        formats = {"r_hat": "{:.3f}".format, "ess": "{:.0f}".format}
        table = self.to_frame().to_string(float_format="{:.5g}".format, formatters=formats)
        return f"{self._heading()}\n{table}"

    def _repr_html_(self) -> str:
        import html

        return f"<p>{html.escape(self._heading())}</p>{self.to_frame().to_html()}"

    def _heading(self) -> str:
        chains, draws, _ = self.values.shape
        particles = f", {self.particles:,} particles" if self.particles else ""
        return f"{chains} x {draws:,} draws, {self.acceptance:.0%} accepted{particles}: {self.message}"


def _flat(parts: dict[str, Tensor]) -> np.ndarray:
    return np.concatenate([part.numpy().ravel() for part in parts.values()])
