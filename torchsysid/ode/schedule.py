"""The data of an ODE problem, as the flat tables that solvers read."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from torchsysid.data.signals import segments as cut_into_segments
from torchsysid.data.table import Data
from torchsysid.models.ode import Declaration
from torchsysid.ode.kernel.layout import (
    END,
    JOB_WIDTH,
    LONGEST_STEP,
    ORIGIN,
    ROW,
    ROW_STOP,
    SEGMENT,
    SEGMENT_STOP,
)


@dataclass(frozen=True, eq=False)
class Schedule:
    """Jobs, each a run of rows and of segments. Times in the first columns count from the job's origin.

    Attributes:
        jobs: ``[jobs, JOB_WIDTH]``, with the columns of ``kernel.layout``.
        rows: ``[rows + 1, 2 + 2 m]``: the time since the origin, the time itself, m measurements (0 where
            missing), and their weights 1 / sd (0 where missing). The last row is a spare.
        segments: ``[segments + 1, width]``, as in ``data.signals``. The last one is a spare.
        experiments: ``[jobs]``, the position of each job's experiment in the data.
        source: ``[rows]``, the position of each row in the data.
    """

    jobs: Tensor
    rows: Tensor
    segments: Tensor
    experiments: Tensor
    source: np.ndarray

    @classmethod
    def of(cls, declared: Declaration, data: Data, device: torch.device, measured: bool) -> Schedule:
        """One job for each experiment: its rows that hold a measurement, or all of them without their values."""
        origins = _origins(declared.t0, data.times[data.order[data.offsets[:-1]]], data)
        source, offsets, m = data.order, data.offsets, len(declared.outputs) * measured
        if measured:
            data.check_distinct(declared.outputs)
            y = np.array([data.column(name) for name in declared.outputs])
            present = ~np.isnan(y)
            if not (keep := present.any(axis=0)).all():
                kept = np.flatnonzero(keep[source])
                source, offsets = source[kept], np.searchsorted(kept, offsets)
            if not len(source):
                raise ValueError(
                    f"the data hold no measurement: {list(declared.outputs)} are empty in every row"
                )
        picked = slice(None) if len(source) == len(data) and _rises(source) else source
        rows = np.empty((len(source) + 1, 2 + 2 * m))
        times = rows[:-1, 1] = data.times[picked]
        np.subtract(times, _each(origins, offsets), out=rows[:-1, 0])
        if measured:
            weights = (
                present / np.where(present, data.deviations(declared.outputs).T, 1) if data.sd else present
            )
            rows[:-1, 2 : 2 + m], rows[:-1, 2 + m :] = np.where(present, y, 0).T[picked], weights.T[picked]
        rows[-1] = rows[-2]
        if (early := rows[offsets[:-1], 0] < 0).any():
            raise ValueError(
                f"the data have a row at time {rows[offsets[early.argmax()], 1]:g}, before the model starts at "
                f"t0 = {declared.t0:g}. Set an earlier t0, or t0 = 'first', or drop the row"
            )
        cut = cut_into_segments(
            data, declared.inputs, declared.interpolate, tuple(declared.impulses), origins
        )
        pieces = with_spare(cut.table)
        pieces[:-1, 0] -= _each(origins, cut.offsets)
        return cls.from_tables(rows, offsets, pieces, cut.offsets, origins, source, device)

    @classmethod
    def from_tables(
        cls,
        rows: np.ndarray,
        row_offsets: np.ndarray,
        segments: np.ndarray,
        segment_offsets: np.ndarray,
        origins: np.ndarray,
        source: np.ndarray,
        device: torch.device,
    ) -> Schedule:
        """Job j gets ``rows[row_offsets[j]:row_offsets[j + 1]]``, and likewise its segments. Both end in a spare."""
        jobs = np.empty((len(origins), JOB_WIDTH))
        jobs[:, ROW], jobs[:, ROW_STOP] = row_offsets[:-1], row_offsets[1:]
        jobs[:, SEGMENT], jobs[:, SEGMENT_STOP] = segment_offsets[:-1], segment_offsets[1:]
        counts = row_offsets[1:] - row_offsets[:-1]
        jobs[:, ORIGIN], jobs[:, END] = origins, rows[row_offsets[1:] - 1, 0] * (counts > 0)
        # A model that reads the time may hide a pulse, which a long step would pass unseen.
        jobs[:, LONGEST_STEP] = jobs[:, END] / np.maximum(20, np.minimum(counts / 2, 500))
        a, b, c, d = (
            torch.from_numpy(table).to(device) for table in (jobs, rows, segments, np.arange(len(jobs)))
        )
        return cls(a, b, c, d, source)

    @property
    def in_order(self) -> bool:
        """Whether the rows stand as they do in the data."""
        return _rises(self.source)

    @cached_property
    def spans(self) -> np.ndarray:
        """``[jobs, 4]`` integers: the first four columns of ``jobs``."""
        return self.jobs.cpu().numpy()[:, :4].astype(np.int64)

    @cached_property
    def counts(self) -> np.ndarray:
        """``[jobs]``: how many rows each has."""
        return self.spans[:, ROW_STOP] - self.spans[:, ROW]

    @cached_property
    def stops(self) -> int:
        """The most rows and segments that any job has."""
        return int((self.counts + self.spans[:, SEGMENT_STOP] - self.spans[:, SEGMENT]).max(initial=0))

    @cached_property
    def numbers(self) -> Tensor:
        """``0, 1, ...`` for the jobs."""
        return torch.arange(len(self.jobs), device=self.jobs.device)

    @cached_property
    def on_cpu(self) -> Schedule:
        return Schedule(
            self.jobs.cpu(), self.rows.cpu(), self.segments.cpu(), self.experiments.cpu(), self.source
        )

    def measurements(self) -> tuple[Tensor, Tensor]:
        """The measurements and their weights, each ``[rows, m]``."""
        y, weights = self.rows[:-1, 2:].chunk(2, dim=1)
        return y, weights

    def only_rows(self, positions: np.ndarray) -> Schedule:
        """The same jobs with only these rows, in sorted order. Solvers take the same steps, up to the last."""
        spare = torch.from_numpy(np.append(positions, -1)).to(self.rows.device)
        jobs = self.jobs.clone()
        jobs[:, :2] = torch.from_numpy(np.searchsorted(positions, self.spans[:, :2]))
        return replace(self, jobs=jobs, rows=self.rows[spare], source=self.source[positions])

    def beginning(self, share: float) -> Schedule:
        """The same jobs with only this share of their rows, from the first on."""
        jobs = self.jobs.clone()
        jobs[:, ROW_STOP] = torch.from_numpy(self.spans[:, ROW] + np.ceil(share * self.counts))
        return replace(self, jobs=jobs)

    def row_grid(self, job: np.ndarray, width: int) -> tuple[np.ndarray, np.ndarray]:
        """``[len(job), width]`` twice: the positions of each job's rows, the last one repeated, and which are real."""
        first, count = self.spans[job, ROW, None], self.counts[job, None]
        return first + np.minimum(np.arange(width), np.maximum(count - 1, 0)), np.arange(width) < count

    def segments_at(self, job: int, times: np.ndarray) -> np.ndarray:
        """The position of the segment that holds each of these times of a job."""
        first, stop = self.spans[job, SEGMENT], self.spans[job, SEGMENT_STOP]
        return first + np.searchsorted(self.segments[first:stop, 0].cpu().numpy(), times, side="right") - 1


def with_spare(table: np.ndarray) -> np.ndarray:
    """A copy with its last row twice."""
    return np.concatenate([table, table[-1:]])


def _rises(positions: np.ndarray) -> bool:
    return bool((positions[1:] > positions[:-1]).all())


def _each(values: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Each job's value for each of its entries, or something that broadcasts to that."""
    return values if len(values) == 1 else np.repeat(values, np.diff(offsets))


def _origins(t0: float | str | None, firsts: np.ndarray, data: Data) -> np.ndarray:
    if t0 == "first":
        return firsts
    if t0 is None and firsts.any():
        late = int(np.flatnonzero(firsts)[0])
        subject = f"experiment {data.experiments[late]!r} starts" if len(firsts) > 1 else "the data start"
        raise ValueError(
            f"{subject} at time {firsts[late]:g}, and the model does not say when initial() holds. In its class, "
            "write t0 = 0 (or another time) if it holds then, or t0 = 'first' if it holds at the first row"
        )
    return np.full(len(firsts), float(t0 or 0))
