"""The base class of stochastic state-space models."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torchsysid.models.base import Model, names_of


class StateSpace(Model):
    """A hidden Markov process that takes one step for each row of the data, written for one state vector.

    Subclasses define these methods. ``t`` is an integer tensor that counts an experiment's rows from 0. With
    ``inputs``, each method takes row ``t``'s values ``u`` as its last argument.

    - ``initial()``: the state at the first row.
    - ``transition(t, x)``: the state at row ``t``, given the state ``x`` at the row before.
    - ``observe(t, x)``: the distribution of row ``t``'s measurement.
    - ``proposal(t, x, y)``, optional: the distribution to draw row ``t``'s state from, in view of its
      measurement ``y``. It makes the filter a guided one, and ``transition`` must then be a distribution.
    - ``lookahead(t, x, y)``, optional: about the log density of ``y`` given the state at the row before.
      It makes the filter an auxiliary one.

    ``initial`` and ``transition`` return a torch distribution, or a tensor that they drew themselves. A state
    or measurement of one entry may be a scalar. ``y`` has one entry for each output, and rows that lack one
    are filtered without ``proposal`` and ``lookahead``.

    Attributes:
        outputs: the measured columns.
        inputs: the columns that are passed as ``u``.
        states: optional names of the entries of ``x``, for tables and plots.
    """

    states: Sequence[str] = ()

    initial: Callable[..., Any]
    transition: Callable[..., Any]
    observe: Callable[..., Any]


class Declaration(NamedTuple):
    """The attributes of a ``StateSpace``, checked, and which of the optional methods it has."""

    states: tuple[str, ...]
    outputs: tuple[str, ...]
    inputs: tuple[str, ...]
    guided: bool
    auxiliary: bool

    @classmethod
    def of(cls, model: StateSpace) -> Declaration:
        kind = type(model).__name__
        for method in ("initial()", "transition(t, x)", "observe(t, x)"):
            if not hasattr(model, method.partition("(")[0]):
                raise TypeError(f"{kind} must define {method}")
        states = names_of(model, "states")
        outputs = names_of(model, "outputs") or states
        if not outputs:
            raise ValueError(f"{kind} must name the columns that it measures, as in outputs = ('y',)")
        optional = (getattr(model, name, None) is not None for name in ("proposal", "lookahead"))
        return cls(states, outputs, names_of(model, "inputs"), *optional)
