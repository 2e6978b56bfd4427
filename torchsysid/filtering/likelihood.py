"""The likelihood of a state-space model, from whichever engine can take it."""

from __future__ import annotations

import copy
import numbers

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution

from torchsysid.compiler.cuda import require_cuda
from torchsysid.compiler.errors import Unsupported, step_aside
from torchsysid.core.calling import Calling
from torchsysid.core.free import FreeParameters
from torchsysid.core.options import count
from torchsysid.data import Data
from torchsysid.filtering import eager
from torchsysid.filtering.compiled import cpu, cuda
from torchsysid.filtering.compiled.traced import Traced
from torchsysid.filtering.drawing import Drawing
from torchsysid.filtering.runs import LIKELIHOOD, Request, Runs
from torchsysid.filtering.series import Series
from torchsysid.filtering.step import Step
from torchsysid.models.state_space import Declaration, StateSpace
from torchsysid.models.support import first_impossible


class FilterLikelihood:
    """Estimates the negative log-likelihood with particle filters.

    Every filter has noise of its own, from ``stream``. So a seed fixes the whole sequence of results, with
    any number of threads. ``particles`` and ``resample_below`` may be changed between calls.
    """

    #: What is done to a particle, and whether the data's measurements are read.
    kind, measured = Step, True

    def __init__(
        self,
        model: StateSpace,
        data: Data,
        free: FreeParameters,
        *,
        engine: str = "auto",
        particles: int = 1000,
        seed: int | None = None,
        resample_below: float = 0.5,
    ) -> None:
        if engine not in ("auto", "compiled", "torch"):
            raise ValueError(f"engine must be 'auto', 'compiled' or 'torch', not {engine!r}")
        self.model, self.free, self.particles, self.resample_below = model, free, particles, resample_below
        self.series = Series(self._declared(), data, free.device, self.measured)
        self.stream = np.random.default_rng(None if seed is None else seed % 2**64)
        self._asked, self._warned = engine, False
        self.last_engine = ""
        self._last: tuple[np.ndarray, Tensor, str] | None = None
        self._pinned: tuple[Step, Traced | None] | None = None
        self._check_settings()

    @property
    def engine(self) -> str:
        """``"compiled"`` or ``"torch"``, for the model as it is now."""
        return "torch" if self._traced() is None else "compiled"

    def losses(self, theta: Tensor, experiments: Tensor | None = None, seeds: Tensor | None = None) -> Tensor:
        """``[P, n]`` physical values -> ``[P]``, over the experiments of these numbers or else over all.

        With ``seeds``, ``[P]``, each candidate's noise comes from its own seed alone.
        """
        return -self.run(self.request(theta, experiments, seeds))[1].log_likelihood.sum(1)

    def request(
        self,
        theta: Tensor,
        experiments: Tensor | None = None,
        seeds: Tensor | None = None,
        keep: int = LIKELIHOOD,
    ) -> Request:
        """The filters for ``losses``."""
        self._check_settings()
        chosen = torch.arange(len(self.free.index)) if experiments is None else experiments.cpu()
        local = self.free.local(theta.detach().to(self.free.device, torch.float64), chosen)
        local = local.reshape(len(theta), len(chosen), local.shape[1])
        if seeds is None:
            keys = self.stream.integers(2**63, size=local.shape[:2])
        else:
            streams = [np.random.default_rng(seed % 2**64) for seed in torch.as_tensor(seeds).tolist()]
            keys = np.array([s.integers(2**63, size=len(self.free.index))[chosen.numpy()] for s in streams])
        settings = self.particles, float(self.resample_below), keep, seeds is not None
        return Request(local, chosen.numpy(), keys.reshape(local.shape[:2]), *settings)

    def run(self, request: Request) -> tuple[Step, Runs]:
        """Run the filters. The same request gives the same results."""
        step, traced = self._pinned or self._prepared()
        if traced is None:
            runs = eager.run(step, self.series, request)
        else:
            runs = (cuda if request.local.is_cuda else cpu).run(traced, self.series, request)
        self.last_engine = "torch" if traced is None else "compiled"
        self._last = request.experiments, runs.failed_at, step.rejection
        return step, runs

    def pinned(self) -> FilterLikelihood:
        """A copy that does not look at the model again, for many calls between which it cannot change."""
        prepared, twin = self._prepared(), copy.copy(self)
        twin._pinned = prepared
        return twin

    def why_failed(self, cause: str = "") -> str:
        """Where the first filter that failed in the last call did so, or nothing if none did.

        Without a known ``cause``, it lists the possible ones.
        """
        if self._last is None or not (failed := (self._last[1] >= 0).nonzero()).numel():
            return ""
        candidate, e = failed[0].tolist()
        experiment, t = int(self._last[0][e]), int(self._last[1][candidate, e])
        place = f"the weights of all particles vanished at {self.series.locate(experiment, t)}"
        if cause:
            return f"{place}. See {cause}"
        message = (
            f"{place}: the measurement is impossible for every particle, a distribution's argument or an "
            "index is out of its range, or a state or density is not finite"
        )
        row = self.series.offsets[experiment] + t
        if not self.series.complete[row] and not self.series.empty[row]:
            message += ". Of the joint distributions, only a normal one can take a row that is partly missing"
        return f"{message}. The model raised {self._last[2]}" if self._last[2] else message

    def impossible_measurement(self) -> str:
        """What is wrong with the first measurement that no parameters could explain, or nothing."""
        free, series, outputs = self.free, self.series, self.series.declared.outputs
        step = Step(self.model, free, series)

        def law_at(row: int) -> Distribution:
            experiment = int(np.searchsorted(series.offsets, row, side="right")) - 1
            t, y, u = series.row(experiment, row - int(series.offsets[experiment]))
            local = free.local(free.values()[None], torch.tensor([experiment]))[0]
            with Calling(free.stand_ins(local), free.device), Drawing(torch.Generator(free.device)):
                return step.observed(t, u, step.start(t, y, u, y)[0])

        found = first_impossible(law_at, series.table[:, : len(outputs)])
        if found is None:
            return ""
        row, column, complaint = found
        return f"{series.data.locate(outputs[column], series.data.order[row])}: {complaint}"

    def _declared(self) -> Declaration:
        return Declaration.of(self.model)

    def _prepared(self) -> tuple[Step, Traced | None]:
        traced = self._traced()
        return self.kind(self.model, self.free, self.series) if traced is None else traced.step, traced

    def _traced(self) -> Traced | None:
        declared = self._declared()
        if declared != self.series.declared:
            self.series = Series(declared, self.series.data, self.free.device, self.measured)
        if self._asked == "torch":
            return None
        try:
            if self.free.device.type != "cpu":
                require_cuda(self.free.device)
            return Traced.of(self.model, self.free, self.series, self.kind)
        except Unsupported as reason:
            if self._asked == "compiled":
                raise ValueError(f"{reason}. Rewrite that, or pass engine='torch'") from None
            if not self._warned:
                self._warned = True
                step_aside(reason)
            return None

    def _check_settings(self) -> None:
        self.particles = count("particles", self.particles)
        if not isinstance(self.resample_below, numbers.Real) or not 0 <= float(self.resample_below) <= 1:
            raise ValueError(
                "resample_below is a share of the particles, from 0 (never resample) to 1 (always), "
                f"not {self.resample_below!r}"
            )
