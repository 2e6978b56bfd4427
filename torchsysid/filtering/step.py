"""What a filter does to one particle, written once: the torch engine maps it, the compiler traces it."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution

from torchsysid.core.calling import Calling, stack_nested
from torchsysid.core.free import FreeParameters
from torchsysid.filtering.drawing import Drawing
from torchsysid.filtering.foreign import ForeignGenerators
from torchsysid.filtering.series import Series
from torchsysid.models.laws import SideBySide, as_law, draw, entrywise
from torchsysid.models.measurement import log_density
from torchsysid.models.state_space import StateSpace

#: (t, y, u, the particle's tensors) -> its new tensors, if any, and a log weight
Piece = Callable[..., tuple[Tensor, ...]]


class Step:
    """The pieces of a step. Each must run inside a ``Calling`` and a ``Drawing``.

    The model is tried at its own parameters and the first row, to learn these attributes.

    Attributes:
        shape, dtype: of the state. It is float64 unless the model keeps it an integer.
        has_density: whether ``transition`` returns a distribution.
        foreign_noise: whether the model has been seen to draw from a generator that is not torch's.
        audited: the ways through its pieces that the torch engine has run again, to look for such draws.
        rejection: the last error with which the model refused a particle on the torch engine.
    """

    def __init__(self, model: StateSpace, free: FreeParameters, series: Series) -> None:
        # A step is cached for as long as its model lives, and must not keep it alive.
        self.model: Any = weakref.proxy(model)
        self._itself = weakref.ref(model)
        self.free, self.declared = free, series.declared
        t, y, u = series.row(0, 0)
        local = free.local(free.values()[None], torch.zeros(1, dtype=torch.int64))[0]
        generator = torch.Generator(free.device).manual_seed(0)
        with torch.no_grad(), Calling(free.stand_ins(local), free.device), Drawing(generator):
            first = _drawn(self._call("initial", u), "initial")
            law = self._call("transition", u, t + 1, first if _is_whole(first) else first.double())
            second = _drawn(law, "transition")
            self.shape = first.shape
            self.dtype = torch.int64 if _is_whole(first) and _is_whole(second) else torch.float64
            self.weigh(t, torch.ones_like(y), u, self._state(second, "transition"))
        self.has_density = isinstance(law, Distribution)
        self.foreign_noise, self.rejection = False, ""
        self.audited: set[tuple[str, int]] = set()
        if self.declared.guided and not self.has_density:
            raise TypeError(
                "a proposal needs the density of the transition, but transition returned a tensor. Return "
                "the distribution instead of a sample of it, or remove proposal"
            )
        if self.declared.states and len(self.declared.states) != self.shape.numel():
            raise ValueError(
                f"states has {len(self.declared.states)} name(s), but initial gave shape {list(self.shape)}"
            )

    @property
    def model_itself(self) -> Any:
        """The model, where ``model`` is a proxy for it."""
        return self._itself()

    @cached_property
    def foreign(self) -> ForeignGenerators:
        """The generators besides torch's that the model could draw from."""
        return ForeignGenerators(self.model_itself)

    @property
    def names(self) -> tuple[str, ...]:
        """One name for each entry of the state."""
        count = self.shape.numel()
        return self.declared.states or (("x",) if count == 1 else tuple(f"x[{k}]" for k in range(count)))

    @property
    def columns(self) -> list[str]:
        """The names of the state's entries and then of the outputs, all different."""
        outputs = self.declared.outputs
        return [*(f"{name}_state" if name in outputs else name for name in self.names), *outputs]

    def blank(self) -> Tensor:
        """Zeros in the form of what a particle carries."""
        return torch.zeros(self.shape, dtype=self.dtype, device="cpu")

    def pieces(self) -> dict[str, Piece]:
        """Those that the model's filter needs, by their names in a compiled program."""
        names = ["start", "move", "weigh"]
        names += ["guide"] * self.declared.guided + ["foresee"] * self.declared.auxiliary
        return {name: getattr(self, name) for name in names}

    def start(self, t: Tensor, y: Tensor, u: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        """The first state. ``x`` is ignored."""
        return self._state(_drawn(self._call("initial", u), "initial"), "initial"), torch.zeros(())

    def move(self, t: Tensor, y: Tensor, u: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        """The next state, from the transition."""
        new = _drawn(self._call("transition", u, t, x), "transition")
        return self._state(new, "transition"), torch.zeros(())

    def guide(self, t: Tensor, y: Tensor, u: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        """The next state, from the proposal, with the log weight that makes up for that."""
        proposal = _law(self._call("proposal", u, t, x, y), "proposal")
        drawn = draw(proposal)
        new = self._state(drawn, "proposal")
        return new, self.density(t, y, u, x, new)[0] - proposal.log_prob(drawn).sum()

    def density(self, t: Tensor, y: Tensor, u: Tensor, x: Tensor, new: Tensor) -> tuple[Tensor]:
        """The transition's log density of ``new``."""
        law = _law(self._call("transition", u, t, x), "transition")
        return (law.log_prob(new.reshape(law.batch_shape + law.event_shape)).sum(),)

    def weigh(self, t: Tensor, y: Tensor, u: Tensor, x: Tensor) -> tuple[Tensor]:
        """The log density of the measurements that are present."""
        return (log_density(self.observed(t, u, x), y, y == y),)

    def foresee(self, t: Tensor, y: Tensor, u: Tensor, x: Tensor) -> tuple[Tensor]:
        """The auxiliary log weight. Of a distribution it is the density of ``y``."""
        value = self._call("lookahead", u, t, x, y)
        if isinstance(value, Distribution):
            return (log_density(_law(value, "lookahead"), y, y == y),)
        return (_drawn(value, "lookahead").double().sum(),)

    def measure(self, t: Tensor, y: Tensor, u: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        """A random measurement."""
        return draw(self.observed(t, u, x)).double().reshape(-1), torch.zeros(())

    def observed(self, t: Tensor, u: Tensor, x: Tensor) -> Distribution:
        """The distribution of a row's measurements."""
        return _law(as_law(self._call("observe", u, t, x)), "observe")

    def _call(self, method: str, u: Tensor, *args: Tensor) -> Any:
        # Copies, because a simulator may well update its arguments in place.
        args = (*args, u) if self.declared.inputs else args
        return getattr(self.model, method)(*(arg.clone() for arg in args))

    def _state(self, value: Tensor, method: str) -> Tensor:
        if value.numel() != self.shape.numel():
            raise TypeError(
                f"{method} gave a state of shape {list(value.shape)}, but initial gave {list(self.shape)}. "
                "The state must keep its size"
            )
        return value.reshape(self.shape).to(self.dtype)


def _is_whole(value: Tensor) -> bool:
    return not value.is_floating_point()


def _law(value: Any, method: str) -> Distribution:
    """The distribution with its checks on: without them ``Poisson(-1).log_prob(0)`` is +1."""
    if not isinstance(value, Distribution):
        raise TypeError(
            f"{method} must return a torch distribution, such as Normal(x, 0.1), not a {type(value).__name__}"
        )
    if isinstance(value, SideBySide):
        return SideBySide([_law(part, method) for part in value.parts])
    law: Distribution = entrywise(as_law(value))
    if not law._validate_args and type(law).arg_constraints is not Distribution.arg_constraints:
        law = copy.copy(law)
        Distribution.__init__(law, law.batch_shape, law.event_shape, validate_args=True)
    return law


def _drawn(value: Any, method: str) -> Tensor:
    if isinstance(value, Distribution):
        return draw(_law(value, method))
    try:
        return stack_nested(value)
    except TypeError:
        raise TypeError(f"{method} must return one distribution or one tensor, not {value!r}") from None
