"""What the two kinds of model have in common."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from torch import nn

from torchsysid.core.parameter import Parameter


class Model(nn.Module):
    """An ``nn.Module`` whose ``outputs`` and ``inputs`` name columns of the data."""

    outputs: Sequence[str] | None = None
    inputs: Sequence[str] = ()

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """As for any module. Bounds and scales are kept, also with ``assign=True``."""
        before = {name: p for name, p in self.named_parameters() if isinstance(p, Parameter)}
        result = super().load_state_dict(*args, **kwargs)
        for name, parameter in before.items():
            loaded = self.get_parameter(name)
            if loaded is not parameter:
                parameter.data = loaded.data
                owner, _, attribute = name.rpartition(".")
                setattr(self.get_submodule(owner), attribute, parameter)
        return result


def names_of(model: Model, attribute: str) -> tuple[str, ...]:
    """An attribute that lists names, as a tuple. One name may stand alone."""
    value = getattr(model, attribute, None)
    names = (
        (value,) if isinstance(value, str) or not isinstance(value, Iterable | None) else tuple(value or ())
    )
    if not all(isinstance(name, str) for name in names) or len(set(names)) < len(names):
        raise ValueError(
            f"{type(model).__name__}.{attribute} must be distinct names, such as ('a', 'b'), but it is {value!r}"
        )
    return names
