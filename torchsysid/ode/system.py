"""An ``ODE`` as four functions of one lane, which both engines call inside a ``Calling`` context."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution

from torchsysid.core.calling import stack_nested
from torchsysid.core.free import FreeParameters
from torchsysid.data.signals import input_degrees
from torchsysid.models.edges import has_edges, penalised
from torchsysid.models.laws import as_law
from torchsysid.models.measurement import centre
from torchsysid.models.ode import ODE, Declaration


class System:
    """Each function returns a list of tensors. ``has_sd`` says whether the data come with deviations."""

    def __init__(self, model: ODE, free: FreeParameters, has_sd: bool) -> None:
        self.model, self.free, self.has_sd = model, free, has_sd
        self.declared = declared = Declaration.of(model)
        self.n, self.m = len(declared.states), len(declared.outputs)
        self.degrees = input_degrees(declared.inputs, declared.interpolate)
        self.first_dose = 1 + sum(self.degrees) + len(self.degrees)  # its column in a segment
        self.likelihood = False  # whether observe gave a distribution when last called
        self.edged = False  # and whether its support moves, in which case a weight is a hardness

    def initial(self, u: Tensor) -> list[Any]:
        return [self._invoke(self.model.initial, "initial", u)]

    def rate(self, t: Tensor, x: Tensor, u: Tensor) -> list[Any]:
        return [self._invoke(self.model, "forward", t, x, u)]

    def outputs(self, t: Tensor, x: Tensor, u: Tensor) -> list[Tensor]:
        """The states, followed by what is predicted for the measurements."""
        seen = self._observe(t, x.clone(), u)
        return [torch.cat([x, self._flat(centre(seen)) if isinstance(seen, Distribution) else seen])]

    def terms(self, t: Tensor, x: Tensor, u: Tensor, y: Tensor, weight: Tensor) -> list[Tensor]:
        """A row's loss, and quantities with scales that give its curvature.

        The Hessian of the loss is about the sum of the outer products of ``scale * gradient(quantity)``.
        """
        seen, present = self._observe(t, x, u), weight > 0
        self.likelihood = isinstance(seen, Distribution)
        if not isinstance(seen, Distribution):
            seen = torch.where(present, seen, 0.0)
            return [((seen - y) * weight).square().sum(), seen, 2**0.5 * weight]
        if self.has_sd:
            raise TypeError(
                "the data have sd, but observe returns a distribution, which sets the noise itself. "
                "Drop sd, or return a tensor for weighted least squares"
            )
        self.edged = has_edges(seen)
        loss, pairs = penalised(seen, y, weight)
        quantities, weights = (torch.cat(parts) for parts in zip(*pairs, strict=True))
        return [loss, quantities, weights.sqrt()]

    def check_state(self, method: str, shape: Sequence[int]) -> None:
        """Raise unless ``initial`` or ``forward`` returned one entry for each state."""
        if [size for size in shape if size != 1] != [self.n][: self.n - 1]:
            raise ValueError(
                f"{self.model.__class__.__name__}.{method} returned shape {list(shape)}, but the model has {self.n} "
                f"states {self.declared.states}. Return one entry for each, as with torch.stack([...])"
            )

    def _invoke(self, function: Any, name: str, *args: Tensor) -> Any:
        result = function(*args) if self.declared.inputs else function(*args[:-1])
        if result is None:
            raise TypeError(
                f"{self.model.__class__.__name__}.{name} returned None. Is its return statement missing?"
            )
        if isinstance(result, Mapping):
            order = "outputs" if name == "observe" else "states"
            raise TypeError(
                f"{self.model.__class__.__name__}.{name} returned a dict. Return a list or a tensor in the order "
                f"of {order}, {getattr(self.declared, order)}"
            )
        return result

    def _observe(self, t: Tensor, x: Tensor, u: Tensor) -> Tensor | Distribution:
        if self.declared.observed is not None:
            return x if self.declared.outputs == self.declared.states else x[list(self.declared.observed)]
        seen = as_law(self._invoke(self.model.observe, "observe", t, x, u))
        return seen if isinstance(seen, Distribution) else self._flat(stack_nested(seen))

    def _flat(self, seen: Tensor) -> Tensor:
        if seen.numel() != self.m:
            raise ValueError(
                f"{self.model.__class__.__name__}.observe returned shape {list(seen.shape)}, but the model has "
                f"{self.m} outputs {self.declared.outputs}. Return one entry for each name in outputs"
            )
        return seen.reshape(-1)
