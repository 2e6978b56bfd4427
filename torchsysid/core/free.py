"""The free entries of a model, and which of them each experiment sees."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from functools import cached_property
from itertools import islice

import numpy as np
import torch
from torch import Tensor, nn

from torchsysid.core.box import Box, flatten
from torchsysid.core.calling import CPU
from torchsysid.core.parameter import Parameter, check_inside

_KINDS = (Parameter, nn.Parameter)


class FreeParameters:
    """Relates two vectors of physical values.

    The *whole* vector, of ``size`` entries, lists every free parameter in registration order. The *local*
    vector is what one experiment sees: the shared entries and its own slice of each ``per_experiment``
    parameter. Fixed ``per_experiment`` parameters follow its ``directions`` free entries, because they too
    differ between experiments.

    Attributes:
        named: attribute name -> free parameter.
        index: ``[experiments, local entries]``, positions in the whole vector followed by the fixed entries.
        own: ``[directions]``, whether a local entry belongs to one experiment alone.
    """

    def __init__(self, model: nn.Module, experiments: Sequence[Hashable]) -> None:
        everything = dict(model.named_parameters())
        _check_reachable(model, set(map(id, everything.values())))
        self.named = {name: p for name, p in everything.items() if p.requires_grad}
        fixed = {name: p for name, p in everything.items() if not p.requires_grad and _labels(p)}
        self.tensors = list(self.named.values())
        self._fixed = list(fixed.values())
        self.device = next((p.device for p in everything.values()), CPU)
        self.size = sum(p.numel() for p in self.tensors)

        self._slices: list[tuple[nn.Parameter, slice, torch.Size]] = []
        columns, own = [np.empty((len(experiments), 0), dtype=np.int64)], []
        start = local = 0
        for name, parameter in {**self.named, **fixed}.items():
            shape = parameter.shape[1:] if _labels(parameter) else parameter.shape
            count = shape.numel()
            rows = _rows(name, _labels(parameter), experiments)
            columns.append(start + rows[:, None] * count + np.arange(count))
            self._slices.append((parameter, slice(local, local + count), shape))
            own += [bool(_labels(parameter))] * (count if parameter.requires_grad else 0)
            start += parameter.numel()
            local += count
        self.index = torch.from_numpy(np.concatenate(columns, axis=1)).to(self.device)
        self.own = np.array(own, dtype=bool)
        self.directions = len(own)
        self.shared_only = not self._fixed and not any(own)

    @property
    def spans(self) -> list[slice]:
        """Where each free parameter lies in the local vector."""
        return [part for parameter, part, _ in self._slices if parameter.requires_grad]

    @staticmethod
    def signature(model: nn.Module) -> list[tuple[object, ...]]:
        """Changes when a parameter is added, replaced, fixed, freed or moved."""
        return [(id(p), p.requires_grad, p.shape, p.device, _labels(p)) for p in model.parameters()]

    @cached_property
    def names(self) -> list[str]:
        """One name for each entry of the whole vector, such as ``"growth"`` or ``"x0[1]"``."""
        return [
            f"{name}[{', '.join(map(str, position))}]" if position else name
            for name, parameter in self.named.items()
            for position in np.ndindex(*parameter.shape)
        ]

    def values(self) -> Tensor:
        """The whole vector as the model holds it now."""
        return (
            flatten(self.tensors) if self.tensors else torch.zeros(0, dtype=torch.float64, device=self.device)
        )

    def box(self) -> Box:
        """The search box of the whole vector."""
        return Box.of(self.tensors)

    @cached_property
    def local_box(self) -> Box:
        """The search box of the free local entries. Open entries take their unit from their first values."""
        return self.box()[self.index[0, : self.directions]]

    def check(self) -> None:
        """Raise unless there is something to estimate and it lies inside its bounds."""
        if not self.size:
            raise ValueError(
                "the model has no free parameter. Declare one in __init__, after super().__init__(), "
                "as in self.k = sysid.Parameter(bounds=(0, 1)), or free one with requires_grad_(True)"
            )
        for name, parameter in self.named.items():
            box = Box.of([parameter])
            check_inside(parameter.detach().reshape(-1), box.lower, box.upper, f"parameter {name!r}")

    def split(self, whole: Tensor) -> dict[str, Tensor]:
        """``[..., size]`` -> attribute name -> ``[..., *shape]``."""
        parts = whole.split([p.numel() for p in self.tensors], dim=-1)
        return {
            name: part.reshape(whole.shape[:-1] + parameter.shape)
            for (name, parameter), part in zip(self.named.items(), parts, strict=True)
        }

    def local(self, whole: Tensor, experiments: Tensor) -> Tensor:
        """``[P, size]`` -> ``[P * E, local entries]`` for ``[E]`` or ``[P, E]`` experiments, which run fastest."""
        if self.shared_only and experiments.shape[-1] == 1:
            return whole
        if self._fixed:
            whole = torch.cat([whole, flatten(self._fixed).expand(len(whole), -1)], dim=1)
        index = self.index[experiments].expand(len(whole), -1, -1)
        return whole.gather(1, index.flatten(1)).view(len(whole) * index.shape[1], index.shape[2])

    def stand_ins(self, local: Tensor) -> dict[int, Tensor]:
        """``id`` of each parameter -> its part of one local vector, as ``Calling`` takes them."""
        return {id(parameter): local[part].view(shape) for parameter, part, shape in self._slices}


def _check_reachable(model: nn.Module, registered: set[int]) -> None:
    """Raise for parameters that look free, but could not be varied."""
    for path, module in model.named_modules():
        if isinstance(module, torch.jit.ScriptModule) and any(p.requires_grad for p in module.parameters()):
            raise TypeError(f"{path} is TorchScript, whose parameters cannot be varied. Use the plain module")
        for owner in (module, *type(module).__mro__[:-2]):
            for name, value in vars(owner).items():
                items = (
                    value.values()
                    if type(value) is dict
                    else value
                    if type(value) in (list, tuple)
                    else [value]
                )
                for item in islice(items, 100):
                    if type(item) in _KINDS and item.requires_grad and id(item) not in registered:
                        raise TypeError(
                            f"{type(module).__name__}.{name} holds a parameter that torch does not register, and "
                            "that would not be fitted. Set it in __init__, alone or in an nn.ParameterList"
                        )


def _labels(parameter: nn.Parameter) -> list[Hashable] | None:
    return getattr(parameter, "per_experiment", None)


def _rows(name: str, labels: list[Hashable] | None, experiments: Sequence[Hashable]) -> np.ndarray:
    if labels is None:
        return np.zeros(len(experiments), dtype=np.int64)
    position = {label: row for row, label in enumerate(labels)}
    for label in experiments:
        if label not in position:
            raise ValueError(
                f"parameter {name!r} has no value for experiment {label!r}: it was declared for "
                f"{labels[:10]}{'...' if len(labels) > 10 else ''}. Declare it with per_experiment=data.experiments"
            )
    return np.array([position[label] for label in experiments], dtype=np.int64)
