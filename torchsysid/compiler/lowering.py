"""Turn a tape into a scalar graph."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from torchsysid.compiler.draws import DRAWS
from torchsysid.compiler.elementwise import BITWISE, ELEMENTWISE, trunc
from torchsysid.compiler.errors import Unsupported
from torchsysid.compiler.graph import ZERO, Node, const, indicator, truth, var
from torchsysid.compiler.tape import Entry, Indices, Lifted, Literal, View
from torchsysid.compiler.tensorwise import TENSORWISE, Nodes, broadcast, filled

#: Operators that only move data. Torch runs them itself, on tensors of node numbers.
MOVES = frozenset(
    "cat stack index index_select gather take roll flip repeat diag_embed tril triu block_diag constant_pad_nd "
    "index_copy index_fill select_scatter slice_scatter diagonal_scatter select_backward slice_backward "
    "reflection_pad1d replication_pad1d".split()
)
_WRITES = frozenset(("index_put", "index_add", "scatter_add"))


def operator_name(func: Any) -> str:
    name: str = func.overloadpacket.__name__.removesuffix("_")
    specific = f"{name}.{func._overloadname}"
    return specific if any(specific in table for table in (ELEMENTWISE, TENSORWISE, DRAWS)) else name


def require(func: Any, values: Sequence[Any], is_traced: Callable[[Any], bool]) -> None:
    """Raise ``Unsupported`` unless this call can be lowered. It runs while the user's line is on the stack."""
    name = operator_name(func)
    arguments = dict(zip((argument.name for argument in func._schema.arguments), values, strict=True))
    indices = arguments.get("indices", arguments.get("index"))
    if name == "_local_scalar_dense":
        raise Unsupported("a computed tensor used as a plain number or as an index")
    if is_traced(indices) and not (name == "index_put" and _is_masked_fill(*values)):
        raise Unsupported(f"{name} at computed positions (torch.where can take the place of a mask)")
    known = any(name in table for table in (ELEMENTWISE, TENSORWISE, DRAWS, MOVES, _WRITES))
    if name in BITWISE:
        known = all(value.dtype == torch.bool for value in values if isinstance(value, torch.Tensor))
    if not known or "out" in arguments:
        raise Unsupported(f"the operation {name}{' with out=' if known else ''}")


def _is_masked_fill(x: torch.Tensor, indices: Sequence[Any], value: torch.Tensor, accumulate: bool) -> bool:
    whole = len(indices) == 1 and indices[0].dtype == torch.bool and indices[0].shape == x.shape
    return whole and value.numel() == 1 and not accumulate


class Lowering:
    """Runs a tape on nodes. ``constants[k]`` stands for the run's constant number k.

    Attributes:
        marks: for ``"guard"``, ``"output"`` and ``"valid"``, the arrays of nodes in the order of the tape.
        draws: how many entries of each array of noise the tape reads.
    """

    def __init__(self, tape: Sequence[Entry], constants: Sequence[Node]) -> None:
        self._constants = np.array(constants, dtype=object)
        self._storages: dict[int, Nodes] = {}
        self.marks: dict[str, list[Nodes]] = {"guard": [], "output": [], "valid": []}
        self.draws: Counter[str] = Counter()
        for entry in tape:
            self._run(entry)

    def _run(self, entry: Entry) -> None:
        if entry.operator == "input":
            (array, start), view = entry.operands, entry.results[0]
            self._storages[view.storage] = np.array(
                [var(array, start + k) for k in range(view.length)], dtype=object
            )
        elif isinstance(entry.operator, str):
            self.marks[entry.operator].append(self._read(entry.operands[0]))
        else:
            try:
                values = self._compute(entry, [self._read(operand) for operand in entry.operands])
            except NotImplementedError:
                raise Unsupported(f"these arguments of {operator_name(entry.operator)}") from None
            # Results beyond those that a rule gives are torch's own workspace.
            for view, nodes in zip(
                entry.results, values if isinstance(values, list) else [values], strict=False
            ):
                self._write(view, converted(nodes, view.dtype, operator_name(entry.operator)))

    def _compute(self, entry: Entry, args: list[Any]) -> Any:
        name = operator_name(entry.operator)
        name = BITWISE.get(name, name)
        if name in DRAWS:
            shaped = filled(entry.results[0].shape, ZERO)
            return broadcast(lambda _, *scalars: DRAWS[name](self._draw, *scalars), shaped, *args)
        if name in ELEMENTWISE:
            return broadcast(ELEMENTWISE[name], *args)
        if name in TENSORWISE:
            scalars = [str(argument.type) != "Tensor" for argument in entry.operator._schema.arguments]
            return TENSORWISE[name](
                *(_unwrapped(arg) if scalar else arg for arg, scalar in zip(args, scalars, strict=True))
            )
        if name in MOVES:
            return _move(entry.operator, args)
        return _write_at(name, *args)

    def _draw(self, array: str) -> Node:
        self.draws[array] += 1
        return var(array, self.draws[array] - 1)

    def _read(self, operand: Any) -> Any:
        if isinstance(operand, View):
            return np.asarray(self._storage(operand)[positions(operand)], dtype=object)
        if isinstance(operand, Lifted):
            return self._constants[operand.start : operand.start + math.prod(operand.shape)].reshape(
                operand.shape
            )
        if isinstance(operand, Literal):
            return const(operand.value)
        if isinstance(operand, Indices):
            return torch.tensor(operand.values, dtype=operand.dtype, device="cpu").reshape(operand.shape)
        return [self._read(item) for item in operand] if isinstance(operand, tuple) else operand

    def _storage(self, view: View) -> Nodes:
        return self._storages.setdefault(view.storage, filled((view.length,), const(math.nan)))

    def _write(self, view: View, nodes: Nodes) -> None:
        nodes = (
            nodes.reshape(view.shape)
            if nodes.size == math.prod(view.shape)
            else np.broadcast_to(nodes, view.shape)
        )
        self._storage(view)[positions(view).reshape(-1)] = nodes.reshape(-1)


def _unwrapped(value: Any) -> Any:
    return value.item() if isinstance(value, np.ndarray) and not value.ndim else value


def positions(view: View) -> np.ndarray:
    grid = np.indices(view.shape, sparse=True)
    return np.asarray(view.offset + sum(axis * step for axis, step in zip(grid, view.stride, strict=True)))


def converted(nodes: Any, dtype: torch.dtype, name: str) -> Nodes:
    nodes = np.asarray(nodes, dtype=object)
    if dtype == torch.bool:
        return broadcast(lambda node: indicator(truth(node)), nodes)
    if not dtype.is_floating_point and name in ("_to_copy", "copy"):
        return broadcast(lambda node: node if node is indicator(truth(node)) else trunc(node), nodes)
    return nodes


def move_numbers(func: Any, args: list[Any]) -> np.ndarray:
    """Let torch run an operator of ``MOVES`` on arrays of whole numbers. What it fills with is 0."""

    def movable(value: Any, scalar: bool = False) -> Any:
        if isinstance(value, list):
            return [movable(item) for item in value]
        if isinstance(value, np.ndarray):
            return float(value) if scalar else torch.from_numpy(np.array(value, dtype=np.float64))
        return value

    pairs = zip(func._schema.arguments, args, strict=True)
    moved = func(
        **{argument.name: movable(value, str(argument.type) == "number") for argument, value in pairs}
    )
    return moved.numpy().astype(np.int64)  # type: ignore[no-any-return]


def _move(func: Any, args: list[Any]) -> Nodes:
    table = [ZERO]

    def numbered(value: Any) -> Any:
        if isinstance(value, list):
            return [numbered(item) for item in value]
        if not isinstance(value, np.ndarray):
            return value
        table.extend(value.flat)
        return np.arange(len(table) - value.size, len(table)).reshape(value.shape)

    moved = move_numbers(func, numbered(args))
    return np.asarray(np.array(table, dtype=object)[moved], dtype=object)


def _write_at(name: str, x: Nodes, *args: Any) -> Nodes:
    slots = torch.arange(x.size, device="cpu").reshape(x.shape)
    if name == "index_put":
        indices, values, accumulate = args
        if isinstance(indices[0], np.ndarray):
            return broadcast(ELEMENTWISE["where"], indices[0], values.reshape(()), x)
        targets = torch.ops.aten.index(slots, indices)
    elif name == "index_add":
        dim, index, values, alpha = args
        targets, values, accumulate = (
            slots.index_select(dim, index),
            broadcast(ELEMENTWISE["mul"], values, alpha),
            True,
        )
    else:
        dim, index, values = args
        targets, values, accumulate = slots.gather(dim, index), values[tuple(map(slice, index.shape))], True
    result = x.copy().reshape(-1)
    for target, value in zip(
        targets.reshape(-1).tolist(), np.broadcast_to(values, targets.shape).flat, strict=True
    ):
        result[target] = result[target] + value if accumulate else value
    return result
