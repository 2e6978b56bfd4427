"""The ``torch.optim`` contract, kept once for all optimizers that need only losses."""

from __future__ import annotations

import math
import operator
import warnings
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT

from torchsysid.core.box import assign
from torchsysid.optim.objective import Closure, NoLoss, Objective, from_first_rank
from torchsysid.optim.space import Group, Space, admit, layout

Run = dict[str, Any]

_PER_GROUP = ("lr", "bounds", "scale")


class BoxOptimizer(Optimizer):
    """Minimises a closure's value inside bounds. A subclass writes ``_advance`` and nothing else.

    A subclass keeps no attributes of its own, because pickle and ``deepcopy`` drop them. Its options
    are in ``self.options`` and its memory is the ``run`` that it is handed.

    Args:
        params: tensors or parameter groups. Those that do not require gradients stay fixed.
        lr: a step in the unit box.
        bounds: ``(lower, upper)`` for every tensor, on top of the bounds of a ``sysid.Parameter``.
        scale: ``"linear"`` or ``"log"``, as for ``sysid.Parameter``.
        seed: of the optimizer's own generator. ``None`` takes a fresh one from the system.
        distributed: whether to sum losses over the ranks of ``torch.distributed``, if it is running.
        options: the subclass's own, as plain Python values.

    A group may have its own ``lr``, ``bounds`` and ``scale``.
    """

    def __init__(
        self,
        params: ParamsT,
        *,
        lr: float,
        bounds: tuple[Any, Any] | None = None,
        scale: str | None = None,
        seed: int | None = None,
        distributed: bool = True,
        **options: Any,
    ) -> None:
        generator = torch.Generator()
        if seed is None:
            generator.seed()
        else:
            generator.manual_seed(operator.index(seed))
        super().__init__(params, dict(lr=lr, bounds=bounds, scale=scale, distributed=distributed, **options))
        # Under a key of its own, since load_state_dict casts a parameter's state to that parameter's dtype.
        self._shared = {"generator": generator.get_state(), "evaluations": 0, "run": {}}

    @property
    def options(self) -> Group:
        """The options that all groups share."""
        return self.param_groups[0]

    @property
    def evaluations(self) -> int:
        """How many points have been scored."""
        return self._shared["evaluations"]

    @property
    def run(self) -> Run:
        """The algorithm's memory after the last step."""
        return _copy_to_cpu(self._shared["run"])

    def add_param_group(self, param_group: Group) -> None:
        """Add a group. A search under way begins again, from the model's values."""
        for name, value in self.defaults.items():
            if name not in _PER_GROUP and param_group.get(name, value) != value:
                raise ValueError(
                    f"{name} is shared by all groups: pass it to {type(self).__name__} itself. "
                    f"A group may set {', '.join(_PER_GROUP)}"
                )
        super().add_param_group(param_group)
        try:
            param_group["lr"] = float(param_group["lr"])
            if not 0 < param_group["lr"] < math.inf:
                raise ValueError(f"lr is a step in the unit box and must be above 0, not {param_group['lr']}")
            admit(param_group)
        except (TypeError, ValueError):
            self.param_groups.pop()
            raise

    def step(self, closure: Closure | None = None) -> Tensor | None:  # type: ignore[override]
        """Score some points and leave the best estimate so far in the model.

        Args:
            closure: returns the loss at the model's parameters, and may call ``backward()``. It is
                called at least once, and all its calls in one step must use the same data. If it has
                ``score(parameters, values)``, mapping ``[P, n]`` to ``[P]``, that is called instead.

        Returns:
            The loss of the estimate, or ``None`` if the closure returned ``None``.
        """
        if not callable(closure):
            raise TypeError(
                f"{type(self).__name__} scores its own trial points, so it needs a function that returns "
                "the loss: optimizer.step(lambda: loss_fn(model(x), y))"
            )
        shared = self._shared = _copy_to_cpu(self._shared)
        objective, values = self._begin(closure, shared)
        try:
            loss = self._advance(shared["run"], objective)
            if objective.distributed and objective.estimate is not None:
                objective.estimate = from_first_rank(objective.estimate, objective.device)
        except NoLoss:
            warnings.warn("the closure returned None instead of a loss, so a step was skipped", stacklevel=3)
            return None
        except BaseException:
            if objective.salvage is not None:
                self._salvage(shared["run"], objective, *objective.salvage)
            raise
        finally:
            space = objective.space
            if objective.estimate is not None:
                values = space.box.from_unit(objective.estimate)
            assign(space.tensors, values)
            shared["values"] = space.read()
            shared["generator"] = objective.generator.get_state()
            shared["evaluations"] += objective.evaluations
        return torch.as_tensor(loss, dtype=torch.float64, device=objective.device)

    def _advance(self, run: Run, objective: Objective) -> Tensor | float:
        """Take one step: call ``objective`` at least once, set its ``estimate``, and return that one's loss.

        ``run`` is empty at first, and again when the free entries or their bounds have changed. It may
        hold tensors, Python numbers, strings, and lists and dicts of them. Replace a tensor instead
        of writing into it, since an earlier ``state_dict()`` may share it. What ``run`` holds when
        ``objective`` raises is kept, so it must make sense at every call.
        """
        raise NotImplementedError

    def _salvage(self, run: Run, objective: Objective, points: Tensor, losses: Tensor) -> None:
        """Keep what is worth keeping of the points scored in a call that an exception cut short."""

    def _begin(self, closure: Closure, shared: dict[str, Any]) -> tuple[Objective, Tensor]:
        """The step's objective, and the physical values that it starts from."""
        distributed = self.options["distributed"] and dist.is_available() and dist.is_initialized()
        space = getattr(self, "_space", None)
        if space is None or space.layout != layout(self.param_groups):
            space = self._space = Space(self.param_groups)
        device, values = space.tensors[0].device, space.read()
        if distributed:
            values = from_first_rank(values, device)
            shared["generator"] = from_first_rank(shared["generator"], device)
        if "space" not in shared or not space.resume(shared["space"]):
            if not torch.equal(values, space.first):  # open entries take their unit from their first value
                assign(space.tensors, values)
                space = self._space = Space(self.param_groups)
            shared.update(space=space.saved(), values=values, run={})
        moved = not torch.equal(values, shared["values"])
        rates = [float(group["lr"]) for group in self.param_groups]
        lr = torch.tensor(rates, dtype=torch.float64, device="cpu")
        generator = torch.Generator().set_state(shared["generator"])
        objective = Objective(
            closure,
            space,
            values,
            moved=moved,
            lr=lr[space.owner],
            generator=generator,
            distributed=distributed,
        )
        return objective, values

    @property
    def _shared(self) -> dict[str, Any]:
        return self.state["shared"]  # type: ignore[index]

    @_shared.setter
    def _shared(self, shared: dict[str, Any]) -> None:
        self.state["shared"] = shared  # type: ignore[index]


def _copy_to_cpu(item: Any) -> Any:
    """New containers, so that a ``state_dict()`` stays as it was. Lightning moves state to its device."""
    if isinstance(item, dict):
        return {key: _copy_to_cpu(value) for key, value in item.items()}
    if isinstance(item, list):
        return [_copy_to_cpu(value) for value in item]
    return item.cpu() if isinstance(item, Tensor) and not item.is_cpu else item
