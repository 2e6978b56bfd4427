"""The rows of the data, as a filter steps through them."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from torchsysid.data import Data
from torchsysid.models.state_space import Declaration


class Series:
    """The measurements and inputs, sorted by experiment and time. ``measured=False`` reads inputs alone.

    Attributes:
        table: ``[rows, outputs + inputs]`` on ``device``. NaN is a missing measurement.
        complete, empty: ``[rows]``, whether a row has all of its measurements, or none.
        offsets: ``[experiments + 1]``, where each experiment starts.
    """

    def __init__(
        self, declared: Declaration, data: Data, device: torch.device, measured: bool = True
    ) -> None:
        if measured and data.sd:
            raise ValueError(
                "sd= has no meaning for a StateSpace, whose observe gives the whole distribution. Remove it. "
                "To use a column of standard deviations there, name it in inputs"
            )
        self.data, self.declared, self.offsets = data, declared, data.offsets
        data.check_distinct([*declared.outputs, *declared.inputs])
        columns = [data.column(name) if measured else np.full(len(data), np.nan) for name in declared.outputs]
        table = np.stack([*columns, *map(self._input, declared.inputs)], axis=1)[data.order]
        missing = np.isnan(table[:, : len(columns)])
        self.complete, self.empty = ~missing.any(axis=1), missing.all(axis=1)
        if measured and self.empty.all():
            raise ValueError(f"the data has no measurement: every cell of {list(declared.outputs)} is empty")
        self.table = torch.from_numpy(table).to(device)

    def rows(self, experiment: int) -> range:
        return range(self.offsets[experiment], self.offsets[experiment + 1])

    def row(self, experiment: int, t: int) -> tuple[Tensor, Tensor, Tensor]:
        """``t``, ``y`` and ``u`` as the model's methods take them."""
        values, outputs = self.table[self.offsets[experiment] + t], len(self.declared.outputs)
        return torch.full((), t, device=values.device), values[:outputs], values[outputs:]

    def unsorted(self, values: Tensor, axis: int = 0) -> Tensor:
        """Values for the sorted rows, in the order of the data's own rows."""
        return values.index_select(axis, torch.from_numpy(np.argsort(self.data.order)).to(values.device))

    def locate(self, experiment: int, t: int) -> str:
        """A row in words, for a message."""
        labels = self.data.experiments
        place = self.data.locate(self.declared.outputs[0], self.data.order[self.offsets[experiment] + t])
        return f"t = {t}{f' of experiment {labels[experiment]!r}' if len(labels) > 1 else ''} ({place})"

    def _input(self, name: str) -> np.ndarray:
        values, order = self.data.column(name), self.data.order
        if np.isnan(values).any():
            place = self.data.locate(name, int(np.isnan(values).argmax()))
            raise ValueError(f"{place}: the input is missing. A StateSpace needs its inputs in every row")
        clash = (np.diff(self.data.times[order]) == 0) & (np.diff(values[order]) != 0)
        clash[self.offsets[1:-1] - 1] = False
        if clash.any():
            raise ValueError(
                f"{self.data.locate(name, order[clash.argmax() + 1])}: the input has two values at one time. "
                "If the table holds several runs, name the column of their labels with experiment=..."
            )
        return values
