"""A result as a table: in a terminal, in a notebook, and as a DataFrame."""

from __future__ import annotations

import contextlib
import html
import math
import textwrap
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from torchsysid.models.measurement import NoCentre

if TYPE_CHECKING:
    from torchsysid.estimation.estimate import Estimate
    from torchsysid.estimation.result import Result

MOST_ROWS, MOST_NAMES = 40, 12
#: By engine, the rows of a state-space fit beyond which its RMSE takes too long to print.
MOST_FILTERED = {"compiled": 20_000, "torch": 2000}
STRONG = 0.95  # a correlation that is worth a remark


def parameter_frame(result: Estimate, level: float) -> pd.DataFrame:
    information, box = result.information, result.fitted.box
    covariance = information.covariance
    theta, lower, upper, range_ = (
        part.cpu().numpy()
        for part in (result.fitted.theta, box.lower, box.upper, box.slope(result.fitted.theta))
    )
    stderr = covariance.stderr
    reach = information.quantile(level) * stderr
    side = np.where(theta - lower < upper - theta, "on its lower bound", "on its upper bound")
    poor = np.isfinite([stderr, lower, upper]).all(axis=0) & (stderr > range_)
    marks = (
        np.where(covariance.undetermined, "not identifiable", ""),
        np.where(covariance.on_bound, side, ""),
        np.where(poor, "poorly determined", ""),
    )
    columns = {
        "estimate": theta,
        "stderr": stderr,
        "lower": np.where(covariance.undetermined, -np.inf, np.maximum(theta - reach, lower)),
        "upper": np.where(covariance.undetermined, np.inf, np.minimum(theta + reach, upper)),
        "note": [", ".join(filter(None, parts)) for parts in zip(*marks, strict=True)],
    }
    return pd.DataFrame(columns, index=pd.Index(result.names, name="parameter"))


def as_text(result: Result) -> str:
    cells = _cells(result)
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    line = "  ".join(f"{{:{side}{width}}}" for side, width in zip("<>>><", widths, strict=True))
    table = [line.format(*row).rstrip() for row in cells]
    facts = [f"{name:<16}{value}" for name, value in _facts(result)]
    remarks = [textwrap.fill(remark, 100, subsequent_indent="  ") for remark in _remarks(result)]
    return "\n\n".join("\n".join(part) for part in ([_heading(result)], table, facts, remarks) if part)


def as_html(result: Result) -> str:
    def table(rows: list[tuple[str, ...]], heads: int) -> str:
        tags = ["th"] * heads + ["td"] * (len(rows) - heads)
        lines = (
            "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in row) + "</tr>"
            for tag, row in zip(tags, rows, strict=True)
        )
        return f"<table>{''.join(lines)}</table>"

    heading, *remarks = (f"<p>{html.escape(text)}</p>" for text in (_heading(result), *_remarks(result)))
    body = heading + table(_cells(result), 1) + table(_facts(result), 0) + "".join(remarks)
    return f'<div class="tex2jax_ignore mathjax_ignore">{body}</div>'  # or a name's $ would start a formula


def _heading(result: Result) -> str:
    state = "converged" if result.converged else "NOT CONVERGED"
    return f"{result.model_name} fitted to {result.information.count} measurements, {state}: {result.message}"


def _cells(result: Result) -> list[tuple[str, ...]]:
    frame = result.to_frame()
    rows: list[tuple[str, ...]] = [("parameter", "estimate", "std. error", "95% interval", "")]
    for name, estimate, stderr, lower, upper, note in frame[:MOST_ROWS].itertuples():
        if 0 <= stderr < math.inf:
            # Enough digits to tell the ends of the interval apart.
            digits = int(np.clip(3 + np.log10(max(abs(estimate), 1e-300)) - np.log10(stderr + 1e-300), 4, 10))
            interval = f"{lower:.{digits}g} to {upper:.{digits}g}"
            rows.append((name, f"{estimate:.{max(digits, 6)}g}", f"{stderr:.3g}", interval, note))
        else:
            rows.append((name, f"{estimate:.6g}", "-", "-", note))
    if len(frame) > MOST_ROWS:
        rows.append((f"and {len(frame) - MOST_ROWS} more", "", "", "", "see to_frame()"))
    return rows


def _facts(result: Result) -> list[tuple[str, ...]]:
    information, error = result.information, result.log_likelihood_error
    facts: list[tuple[str, ...]] = []
    if not information.likelihood:
        facts.append(("SSE" if math.isfinite(information.dof) else "chi-squared", f"{result.loss:.7g}"))
        if 0 < information.dof < math.inf:
            facts.append(
                ("noise sd", f"{information.unit**0.5:.4g}, with {information.dof} degrees of freedom")
            )
    facts += [
        ("log-likelihood", f"{result.log_likelihood:.3f}" + f", Monte Carlo error {error:.2g}" * (error > 0)),
        ("AIC, BIC", f"{result.aic:.2f}, {result.bic:.2f}"),
    ]
    if result.fitted.is_ode or len(result.fitted.data) <= MOST_FILTERED[result.engine]:
        with contextlib.suppress(RuntimeError, NoCentre):  # the model cannot predict: the rest still holds
            facts.append(("RMSE", ", ".join(f"{name} {value:.4g}" for name, value in result.rmse().items())))
    if len(result.final_losses) > 1:
        facts.append(("starts", f"{result.agreed} of {len(result.final_losses)} reached this optimum"))
    particles = f" with {result.particles:,} particles" if result.particles else ""
    return [*facts, ("evaluations", f"{result.evaluations:,}, on the {result.engine} engine{particles}")]


def _remarks(result: Result) -> list[str]:
    remarks = [
        f"Not identifiable: the data do not determine {names[0]}."
        if len(names) == 1
        else f"Not identifiable: {listed(names)} can change together without changing the fit. Fix one."
        for names in result.unidentifiable[:MOST_NAMES]
    ]
    if result.on_bound:
        remarks.append(f"On a bound: {listed(result.on_bound)}. The other errors assume that it holds them.")
    if len(result.names) <= MOST_ROWS:
        matrix = result.correlation.to_numpy()
        pairs = sorted(np.argwhere(np.triu(np.abs(matrix) > STRONG, 1)), key=lambda k: -abs(matrix[*k]))
        texts = [f"{result.names[i]} and {result.names[j]} ({matrix[i, j]:.3f})" for i, j in pairs]
        remarks += [f"Strongly correlated: {listed(texts, 5)}."] * bool(texts)
    if not result.converged and np.isfinite(result.information.covariance.stderr).any():
        remarks.append("The errors and intervals hold only if the estimate is at the optimum.")
    return [*remarks, *result.information.remarks]


def listed(names: list[str], most: int = MOST_NAMES) -> str:
    return ", ".join(names[:most]) + f" and {len(names) - most} more" * (len(names) > most)
