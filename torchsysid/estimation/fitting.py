"""Estimate a model's parameters in one call."""

from __future__ import annotations

import inspect
import math
import numbers
import secrets
from typing import Any

import torch

from torchsysid.core.box import assign
from torchsysid.data.table import Data
from torchsysid.estimation.deterministic import fit_globally, fit_locally
from torchsysid.estimation.monitor import Finding, Monitor, Stop
from torchsysid.estimation.problem import Problem
from torchsysid.estimation.random_search import search_randomly
from torchsysid.estimation.result import Result
from torchsysid.estimation.uncertainty.fitted import Fitted
from torchsysid.models.ode import ODE

METHODS = ("auto", "local", "random_search", "gpo", "spsa")


def fit(
    model: Any,
    data: Data,
    *,
    method: str = "auto",
    seed: int | None = None,
    batch_size: int | None = None,
    max_evaluations: int | None = None,
    progress: bool | None = None,
    **problem_options: Any,
) -> Result:
    """Estimate the model's free parameters from their bounds alone, and leave the estimate in the model.

    Args:
        method: ``"auto"`` searches the whole box and then fits locally, and for a ``StateSpace`` is
            ``"gpo"``. ``"local"`` starts from the model's values alone. ``"random_search"``, ``"gpo"`` and
            ``"spsa"`` run that optimizer and nothing else.
        seed: the same seed gives the same answer.
        batch_size: experiments, or rows of the only one, in each mini-batch of the random search.
        max_evaluations: the most candidates to score. A fit that it ends has not converged.
        problem_options: those of ``Problem``.
    """
    _check_options(method, seed, batch_size, max_evaluations, problem_options)
    seed = secrets.randbits(62) if seed is None else int(seed) % 2**63
    problem = Problem(model, data, seed=seed, **problem_options)
    monitor = Monitor(None if max_evaluations is None else int(max_evaluations))
    with torch.no_grad():
        try:
            finding = _run(problem, method, monitor, seed, batch_size)
        except (Stop, KeyboardInterrupt) as stop:
            theta = problem.free.values() if monitor.best is None else monitor.best
            finding = Finding(theta, False, str(stop) or "the fit was interrupted")
        return _conclude(problem, method, finding, monitor, problem_options)


def _conclude(
    problem: Problem, method: str, finding: Finding, monitor: Monitor, options: dict[str, Any]
) -> Result:
    """Put the estimate into the model, unless the model fails there."""
    free, details = problem.free, finding.details or {}
    before = free.values()
    assign(free.tensors, finding.theta)
    fitted = Fitted.of(problem, finding.theta, options, sign=True)
    fitted.noise = details.get("noise", 0.0 if fitted.is_ode else math.inf)
    loss = details.get("loss", monitor.loss if fitted.signature is None else fitted.signature[0].item())
    if not math.isfinite(loss):
        assign(free.tensors, before)
        raise RuntimeError(_all_failed(problem, method, finding))
    return Result(
        fitted,
        list(free.names),
        free.split(finding.theta.clone()),
        loss,
        finding.converged,
        finding.message,
        monitor.evaluations,
        monitor.history,
        list(finding.ends),
        finding.agreed,
        details,
    )


def _run(problem: Problem, method: str, monitor: Monitor, seed: int, batch_size: int | None) -> Finding:
    if not isinstance(problem.model, ODE) or method in ("gpo", "spsa"):
        from torchsysid.estimation.stochastic import fit_noisily

        return fit_noisily(problem, method, monitor, seed, batch_size)
    if method == "local":
        return fit_locally(problem.objective(), monitor)
    run = fit_globally if method == "auto" else search_randomly
    return run(problem.objective(), monitor, seed, batch_size)


def _all_failed(problem: Problem, method: str, finding: Finding) -> str:
    if not isinstance(problem.model, ODE):
        return f"every candidate failed: {problem.filter.why_failed()}"
    theta, box = finding.theta[None], problem.free.box()
    if method == "local":
        why = problem.objective().why_failed(theta)
        return f"the model fails at its own values, where method='local' starts: {why}. Change them, or use method='auto'"
    unit = torch.rand(15, theta.shape[1], generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    why = problem.objective().why_failed(torch.cat([theta, box.from_unit(unit.to(theta.device))]))
    return (
        f"every candidate failed. Of a sample, {why}. Check the equations, the initial state and the bounds"
    )


def _check_options(
    method: str, seed: Any, batch_size: Any, max_evaluations: Any, problem_options: dict[str, Any]
) -> None:
    known = (
        [
            name
            for f in (fit, Problem)
            for name, p in inspect.signature(f).parameters.items()
            if p.kind is p.KEYWORD_ONLY
        ]
        if problem_options
        else []
    )
    for name in problem_options:
        if name not in known:
            raise TypeError(f"fit has no option {name!r}. Its options are {', '.join(dict.fromkeys(known))}")
    if method not in METHODS:
        raise ValueError(f"method must be one of {METHODS}, not {method!r}")
    if seed is not None and not isinstance(seed, numbers.Integral):
        raise TypeError(f"seed must be an integer or None, not {seed!r}")
    for name, value in (("batch_size", batch_size), ("max_evaluations", max_evaluations)):
        if value is not None and not (isinstance(value, numbers.Real) and value >= 1 and value % 1 == 0):
            raise ValueError(f"{name} must be a whole number of at least 1, not {value!r}")
