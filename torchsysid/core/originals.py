"""Catch a parameter that reaches an operation by a way on which ``Calling`` cannot replace it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from torchsysid.core.importing import DispatchMode


class RefuseOriginals(DispatchMode):
    """Raises when an operation reads the memory of one of these parameters, which should have been replaced."""

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        super().__init__()
        self.storages = {parameter.untyped_storage() for parameter in parameters}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for value in tree_leaves((args, kwargs)) if self.storages else ():
            if (
                isinstance(value, Tensor)
                and value.layout == torch.strided
                and value.untyped_storage() in self.storages
            ):
                raise RuntimeError(
                    f"a parameter reaches {func} in a form that cannot be varied: through TorchScript, a tensor "
                    "subclass, or a view that was kept. Compute it in the method that uses it, from parameter.clone()"
                )
        return func(*args, **(kwargs or {}))
