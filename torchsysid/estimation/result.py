"""What a fit found."""

from __future__ import annotations

from torchsysid.estimation.monitor import Finding, Monitor
from torchsysid.estimation.problem import Problem


class Result:
    """The estimate, its loss, and why the fit stopped."""

    def __init__(self, problem: Problem, finding: Finding, loss: float, monitor: Monitor) -> None:
        self.params = problem.free.split(finding.theta)
        self.loss, self.converged, self.message = loss, finding.converged, finding.message
        self.evaluations, self.history = monitor.evaluations, monitor.history
