"""The base class of ODE and DAE models."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

from torchsysid.models.base import Model, names_of


class ODE(Model):
    """A system of differential equations, written for one state vector.

    Subclasses define these methods. With ``inputs``, each takes their values ``u`` as its last argument.

    - ``initial()``: the state at ``t0``. Its algebraic entries are a guess.
    - ``forward(t, x)``: dx/dt, and for an algebraic state the residual that is held at zero.
    - ``observe(t, x)``, optional: the outputs as a tensor for least squares, or as a torch distribution
      for maximum likelihood.

    Attributes:
        states: the names of the entries of ``x``.
        algebraic: the states that an equation determines, in a semi-explicit DAE of index 1.
        outputs: the measured columns, by default the states. Without ``observe``, each names a state.
        inputs: the columns that are passed as ``u``.
        interpolate: ``"hold"``, ``"linear"`` or ``"cubic"``, or a mapping from input to one of these.
        impulses: column -> the state that its values are added to. A measurement at that time sees the dose.
        t0: the time of ``initial()``, or ``"first"`` for each experiment's first row. Unset, it is 0 and the
            data must start there.
    """

    states: Sequence[str] = ()
    algebraic: Sequence[str] = ()
    interpolate: str | Mapping[str, str] = "hold"
    impulses: Mapping[str, str] = MappingProxyType({})
    t0: float | str | None = None

    initial: Callable[..., Any]
    observe: Callable[..., Any]


class Declaration(NamedTuple):
    """The attributes of an ``ODE``, checked. Names of states have become positions."""

    states: tuple[str, ...]
    algebraic: tuple[int, ...]
    outputs: tuple[str, ...]
    observed: tuple[int, ...] | None  # None where the model has an observe method
    inputs: tuple[str, ...]
    interpolate: str | dict[str, str]
    impulses: dict[str, int]
    t0: float | str | None

    @staticmethod
    def signature(model: ODE) -> str:
        """Changes whenever the declaration would."""
        declared = (
            model.states,
            model.algebraic,
            model.outputs,
            model.inputs,
            model.interpolate,
            model.impulses,
        )
        return f"{declared} {model.t0!r} {'observe' in vars(model) or hasattr(type(model), 'observe')}"

    @classmethod
    def of(cls, model: ODE) -> Declaration:
        kind, states = model.__class__.__name__, names_of(model, "states")
        if not states:
            raise ValueError(f"{kind} must name the entries of its state, as in states = ('x', 'v')")
        if not hasattr(model, "initial") or model.forward.__name__ == "_forward_unimplemented":
            raise TypeError(
                f"{kind} must define initial(), the first state, and forward(t, x), its derivative"
            )

        def positions(names: Sequence[str], attribute: str, hint: str = "") -> tuple[int, ...]:
            for name in names:
                if name not in states:
                    raise ValueError(f"{kind}.{attribute} names {name!r}, but the states are {states}{hint}")
            return tuple(map(states.index, names))

        outputs = names_of(model, "outputs") or states
        hint = ". Define observe(t, x) to measure anything else"
        observed = None if hasattr(model, "observe") else positions(outputs, "outputs", hint)
        algebraic = positions(names_of(model, "algebraic"), "algebraic")
        if not isinstance(model.impulses, Mapping):
            raise TypeError(f"{kind}.impulses must map a column to a state, as in {{'dose': {states[0]!r}}}")
        impulses = dict(
            zip(model.impulses, positions(list(model.impulses.values()), "impulses"), strict=True)
        )
        if set(impulses.values()) & set(algebraic):
            raise ValueError(
                f"{kind}.impulses adds to an algebraic state, which its equation alone determines"
            )
        t0 = model.t0
        if not (
            t0 is None
            or (isinstance(t0, numbers.Real) and math.isfinite(t0))
            or (isinstance(t0, str) and t0 == "first")
        ):
            raise ValueError(f"{kind}.t0 must be a number or 'first', not {t0!r}")
        interpolate = dict(model.interpolate) if isinstance(model.interpolate, Mapping) else model.interpolate
        return cls(states, algebraic, outputs, observed, names_of(model, "inputs"), interpolate, impulses, t0)
