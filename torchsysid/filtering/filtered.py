"""``particle_filter`` and its result."""

from __future__ import annotations

import numbers
import warnings
from typing import Any

import torch
from torch import Tensor

from torchsysid.core.free import FreeParameters
from torchsysid.data import Data
from torchsysid.filtering.likelihood import FilterLikelihood
from torchsysid.filtering.runs import HISTORY, ROWS
from torchsysid.filtering.smoother import Smoothed, smooth
from torchsysid.models.state_space import StateSpace


def particle_filter(
    model: StateSpace,
    data: Data,
    *,
    particles: int = 1000,
    resample_below: float = 0.5,
    seed: int | None = None,
    engine: str = "auto",
    theta: Any = None,
) -> Filtered:
    """Estimate the likelihood of the data, and the hidden state at each row given the rows so far.

    The filter is a bootstrap filter, a guided one if the model has ``proposal``, and an auxiliary one if it
    has ``lookahead``. Its estimate of the likelihood, not of the logarithm, is unbiased.

    Args:
        resample_below: resample, systematically, when the effective sample size falls below this share of
            the particles. 0 is never, and 1 is at every row.
        seed: fixes the result, for one engine on one device. ``None`` takes a fresh one from the system.
        engine: ``"auto"``, ``"compiled"`` or ``"torch"``.
        theta: values of the free parameters to use instead of the model's own: ``[n]`` in the order of
            ``Problem.names``, or ``[P, n]`` for P filters in one call.
    """
    if not isinstance(model, StateSpace) or not isinstance(data, Data):
        raise TypeError(
            "particle_filter takes an instance of a sysid.StateSpace and a sysid.Data, not "
            f"{type(model).__name__} and {type(data).__name__}. Wrap a table with sysid.Data(table)"
        )
    free = FreeParameters(model, data.experiments)
    likelihood = FilterLikelihood(
        model, data, free, engine=engine, particles=particles, seed=seed, resample_below=resample_below
    )
    theta = free.values() if theta is None else torch.as_tensor(theta, dtype=torch.float64)
    if theta.ndim not in (1, 2) or theta.shape[-1] != free.size:
        raise ValueError(
            f"theta must have the shape [{free.size}] or [P, {free.size}], for {free.names}, "
            f"not {list(theta.shape)}"
        )
    filtered = Filtered(likelihood, theta.clone())
    if filtered.message and (complaint := likelihood.impossible_measurement()):
        # Minus infinity is the right likelihood, but no choice of parameters or particles would change it.
        filtered.message = likelihood.why_failed(complaint)
        warnings.warn(filtered.message, RuntimeWarning, stacklevel=2)
    return filtered


class Filtered:
    """What a particle filter found, in the order of the data's rows and on the model's device.

    For ``theta`` of shape ``[P, n]``, every tensor has a leading axis P. Where all weights vanish,
    the log-likelihood is minus infinity, and the rest of that experiment is NaN.

    Attributes:
        log_likelihood: a scalar, summed over the experiments.
        row_log_likelihoods: ``[rows]``, each row's term of that sum, given the rows before it.
        mean: ``[rows, *state]``, the state's mean given the rows up to and including this one.
        ess: ``[rows]``, the effective sample size after each row's measurement.
        states: a name for each entry of the state.
        engine: ``"compiled"`` or ``"torch"``, the one that ran.
        message: where the weights vanished, or nothing if they never did.
    """

    def __init__(self, likelihood: FilterLikelihood, theta: Tensor) -> None:
        self._likelihood, self._leading = likelihood, theta.shape[:-1]
        self._request = likelihood.request(torch.atleast_2d(theta), keep=ROWS)
        step, runs = likelihood.run(self._request)
        self._terms, summary = runs.log_likelihood, self._arranged(runs.summary)
        self.log_likelihood = runs.log_likelihood.sum(1).reshape(self._leading)
        self.row_log_likelihoods, self.ess = summary[..., 0], summary[..., 1]
        self.mean = summary[..., 2:].reshape(self.ess.shape + step.shape)
        self.states, self.engine, self.message = step.names, likelihood.last_engine, likelihood.why_failed()

    def __repr__(self) -> str:
        value = self.log_likelihood.numpy(force=True).round(3)
        size = f"{self.ess.shape[-1]} rows, {self._request.particles} particles"
        return f"Filtered(log_likelihood={value}, {size})\n{self.message}".strip()

    def smooth(self, level: float = 0.95) -> Smoothed:
        """The hidden states given all the rows, with central bands that hold the probability ``level``.

        The filter runs again with the same noise, and this time keeps rows times particles states in memory.
        """
        if not isinstance(level, numbers.Real) or not 0 < level < 1:
            raise ValueError(f"level must be a probability between 0 and 1, such as 0.95, not {level!r}")
        if self.message:
            raise ValueError(f"there is nothing to smooth: {self.message}")
        request, series = self._request._replace(keep=HISTORY), self._likelihood.series
        step, runs = self._likelihood.run(request)
        if not torch.allclose(runs.log_likelihood, self._terms) and not step.foreign_noise:
            raise RuntimeError("the model has changed since it was filtered. Call particle_filter again")
        engine = self._likelihood.last_engine
        summary = self._arranged(smooth(step, series, request, runs.history, float(level), engine))
        states = summary[..., 1:].reshape(*summary.shape[:-1], 4, *step.shape).unbind(summary.ndim - 1)
        return Smoothed(*states, summary[..., 0])  # type: ignore[call-arg]

    def _arranged(self, values: Tensor) -> Tensor:
        return self._likelihood.series.unsorted(values, 1).reshape(self._leading + values.shape[1:])
