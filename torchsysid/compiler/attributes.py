"""Keep a model's attributes as they were, although branches that may never happen are explored."""

from __future__ import annotations

from typing import Any

from torch import nn

Snapshot = list[dict[str, Any]]


class Attributes:
    """Starts every run from the same attributes, and leaves them as the first run did.

    With ``start``, runs begin from those attributes instead, and leave no trace.
    """

    def __init__(self, model: nn.Module | None, start: Snapshot | None = None) -> None:
        self.modules = list(model.modules()) if isinstance(model, nn.Module) else []
        self.saved: list[Snapshot] = []  # before the first run, and after it
        if start is not None:
            self.saved = [start, self.snapshot()]
            self._restore(start)

    def snapshot(self) -> Snapshot:
        return [dict(vars(module)) for module in self.modules]

    def rewind(self) -> None:
        """Call it before each run."""
        if len(self.saved) < 2:
            self.saved.append(self.snapshot())
        if len(self.saved) == 2:
            self._restore(self.saved[0])

    def changed(self) -> bool:
        """Whether the last run has set an attribute to another plain value."""
        return any(
            isinstance(value, int | float | str | None) and value is not before.get(name)
            for module, before in zip(self.modules, self.saved[0], strict=True)
            for name, value in vars(module).items()
        )

    def _restore(self, saved: Snapshot) -> None:
        for module, attributes in zip(self.modules, saved, strict=True):
            for name in vars(module).keys() - attributes.keys():
                del vars(module)[name]
            vars(module).update(attributes)

    def __enter__(self) -> Attributes:
        return self

    def __exit__(self, *_: object) -> None:
        if len(self.saved) == 2:
            self._restore(self.saved[1])
