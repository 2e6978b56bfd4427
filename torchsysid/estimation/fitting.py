"""Estimate a model's parameters in one call."""

from __future__ import annotations

import inspect
import math
import numbers
import os
from collections.abc import Callable
from concurrent.futures import Executor
from typing import Any

import torch

from torchsysid.core.box import assign
from torchsysid.core.options import count
from torchsysid.data.table import Data
from torchsysid.estimation.deterministic import fit_globally, fit_locally
from torchsysid.estimation.monitor import INTERRUPTED, Finding, Monitor, Stop
from torchsysid.estimation.options import chosen_seed
from torchsysid.estimation.parallel import check_executor
from torchsysid.estimation.problem import Problem
from torchsysid.estimation.progress import Bar
from torchsysid.estimation.random_search import search_randomly
from torchsysid.estimation.relay import RelayedProblem
from torchsysid.estimation.result import Result
from torchsysid.estimation.storage.checkpoint import open_journal
from torchsysid.estimation.supervisor import Progress, Supervisor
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
    max_seconds: float | None = None,
    progress: bool | None = None,
    callback: Callable[[Progress], Any] | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    executor: Executor | None = None,
    **problem_options: Any,
) -> Result:
    """Estimate the model's free parameters from their bounds alone, and leave the estimate in the model.

    Args:
        method: ``"auto"`` searches the whole box and then fits locally, and for a ``StateSpace`` is
            ``"gpo"``. ``"local"`` starts from the model's values alone. ``"random_search"``, ``"gpo"`` and
            ``"spsa"`` run that optimizer and nothing else.
        seed: the same seed gives the same answer.
        batch_size: experiments, or rows of the only one, in each mini-batch of the random search.
        max_evaluations, max_seconds: limits on the candidates scored and on the time. A fit that one of them
            or Ctrl-C ends gives the best point so far, and has not converged. A ``StateSpace`` fit always
            uses its budget, and is judged by fresh filter runs at its estimate.
        progress: whether to show a bar. By default it appears on a terminal, after a second.
        callback: is given a ``Progress`` at each improvement, and may return ``True`` to stop the fit.
        checkpoint: a file that is kept up to date. The same call resumes from it, to the same answer.
        executor: a ``concurrent.futures.Executor`` for the global search. It does not change the answer.
        problem_options: those of ``Problem``.
    """
    _check_options(method, max_seconds, callback, problem_options)
    check_executor(executor)
    batch_size = None if batch_size is None else count("batch_size", batch_size)
    budget = None if max_evaluations is None else count("max_evaluations", max_evaluations)
    seed_given, seed, journal = seed is not None, chosen_seed(seed), None
    with Bar(progress, "fit", "evaluations", budget) as bar, torch.no_grad():
        if checkpoint is not None:
            settings = {"method": method, "batch_size": batch_size, **problem_options}
            journal = open_journal(
                checkpoint, Problem(model, data, **problem_options), settings, seed, seed_given
            )
            seed = journal.head["seed"]
        problem = RelayedProblem(model, data, seed=seed, **problem_options)
        monitor = Supervisor(
            budget,
            free=problem.free,
            bar=bar,
            max_seconds=max_seconds,
            callback=callback,
            journal=journal,
            executor=executor,
        )
        if executor is not None:
            monitor.shipped = Fitted.of(problem, problem.free.values(), problem_options, sign=True)
        problem.supervisor = monitor
        try:
            finding = _run(problem, method, monitor, seed, batch_size)
        except (Stop, KeyboardInterrupt) as stop:
            theta = next(p for p in (monitor.best, monitor.hint[0], problem.free.values()) if p is not None)
            finding = Finding(theta, False, str(stop) or INTERRUPTED)
        finally:
            problem.supervisor = None
            if journal is not None:
                journal.write()
        return _conclude(problem, method, finding, monitor, problem_options)


def _conclude(
    problem: Problem, method: str, finding: Finding, monitor: Monitor, options: dict[str, Any]
) -> Result:
    """Put the estimate into the model, unless the model fails there."""
    free, details = problem.free, finding.details or {}
    before = free.values()
    assign(free.tensors, finding.theta)
    # After Ctrl-C, another solve on the slow engine would keep the user waiting.
    interrupted = finding.message == INTERRUPTED
    hurried = interrupted and monitor.best is not None and problem.engine == "torch"
    fitted = Fitted.of(problem, finding.theta, options, sign=not hurried)
    fitted.noise = details.get("noise", 0.0 if fitted.is_ode else math.inf)
    loss = details.get("loss", monitor.loss if fitted.signature is None else fitted.signature[0].item())
    if not math.isfinite(loss):
        assign(free.tensors, before)
        if interrupted:
            raise KeyboardInterrupt
        reason = _all_failed(problem, method, finding)
        raise RuntimeError(reason if monitor.evaluations else f"{finding.message}, and {reason}")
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
        from torchsysid.estimation.stochastic.fitting import fit_noisily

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
        return (
            f"the model fails at its own values, where method='local' starts: {why}. Change them, or use "
            "method='auto'"
        )
    unit = torch.rand(15, theta.shape[1], generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    why = problem.objective().why_failed(torch.cat([theta, box.from_unit(unit.to(theta.device))]))
    return (
        f"every candidate failed. Of a sample, {why}. Check the equations, the initial state and the bounds"
    )


def _check_options(method: str, max_seconds: Any, callback: Any, problem_options: dict[str, Any]) -> None:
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
    if max_seconds is not None and not (isinstance(max_seconds, numbers.Real) and float(max_seconds) > 0):
        raise ValueError(f"max_seconds must be a positive number, not {max_seconds!r}")
    if callback is not None and not callable(callback):
        raise TypeError(f"callback must be a function of one argument, not {callback!r}")
