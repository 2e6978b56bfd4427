"""Run a tape on the codes of ``members``: each operation is lowered once, for all the members of a batch."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from torchsysid.compiler.elementwise import BITWISE, ELEMENTWISE
from torchsysid.compiler.errors import Unsupported
from torchsysid.compiler.graph import const, var
from torchsysid.compiler.lowering import MOVES, Lowering, converted, move_numbers, operator_name, positions
from torchsysid.compiler.tape import Entry, Lifted, View
from torchsysid.compiler.trace import Path
from torchsysid.ode.dropin.members import Codebook, Codes, Coupled

#: Copy -> which operand it copies.
_COPIES = {"clone": 0, "_to_copy": 0, "copy": 1, "fill": 1}
_PRODUCTS = frozenset(("mm", "addmm", "mv", "addmv", "bmm", "baddbmm"))
_SWEEPS = frozenset(("cumsum", "cumprod", "_softmax", "_log_softmax"))
_SYSTEMS = frozenset(("_linalg_solve_ex", "linalg_inv_ex", "linalg_cholesky_ex", "linalg_solve_triangular"))
#: Reduction -> which operand names its axes.
_REDUCTIONS = dict.fromkeys(
    "sum mean prod var.correction std.correction amin amax min max all any logsumexp".split(), 1
)
_REDUCTIONS["linalg_vector_norm"] = 2


class MemberLowering(Lowering):
    """Its outputs are flat arrays of one member's nodes. The parts of the state are the arrays 0, 1, ..."""

    def __init__(self, book: Codebook, path: Path) -> None:
        self.book = book
        self._references = -1 - np.array(path.constants, dtype=np.int64)
        super().__init__(path.tape, ())

    def _run(self, entry: Entry) -> None:
        if entry.operator == "input":
            (array, start), view = entry.operands, entry.results[0]
            self._storages[view.storage] = self._input(array, start, view.length)
            return
        args = [self._read(operand) for operand in entry.operands]
        if entry.operator == "output":
            self.marks["output"].append(self._output(args[0]))
        elif isinstance(entry.operator, str):
            if self.book.division.count > 1 and self.book.owners(args[0].reshape(1, -1)).any():
                raise Coupled
            self.marks[entry.operator].append(self.book.decode(args[0]))
        else:
            for view, codes in zip(entry.results, self._operate(entry, args), strict=False):
                self._write(view, np.asarray(codes))

    def _read(self, operand: Any) -> Any:
        if isinstance(operand, View):
            return np.asarray(self._storage(operand)[positions(operand)])
        if isinstance(operand, Lifted):
            return self._references[operand.start :][: math.prod(operand.shape)].reshape(operand.shape)
        return super()._read(operand)

    def _storage(self, view: View) -> Codes:
        if view.storage not in self._storages:
            self._storages[view.storage] = np.full(view.length, self.book.encode(const(math.nan)))
        return self._storages[view.storage]

    def _input(self, array: str, start: int, length: int) -> Codes:
        book = self.book
        if array == "g":
            return -1 - (book.constants + start + np.arange(length))
        if array == "t":
            return book.encode([var("t")])
        count, slots = book.division.count, book.division.slots(int(array))
        first = sum(map(math.prod, book.division.shapes[: int(array)])) // count
        book.spend(slots.shape[1])
        codes = np.empty(length, dtype=np.int64)
        codes[slots] = book.encode([var("x", first + k) for k in range(slots.shape[1])])
        codes[slots] += np.arange(1, count + 1)[:, None]
        return codes

    def _output(self, codes: Codes) -> np.ndarray:
        book, part = self.book, len(self.marks["output"])
        shapes = book.division.shapes
        # Torchdiffeq flattens each part of a tuple, but not a lone tensor.
        turned = len(shapes) == 1 and codes.squeeze().shape != tuple(n for n in shapes[0] if n != 1)
        if turned or part >= len(shapes) or codes.size != math.prod(shapes[part]):
            raise Unsupported("a derivative whose shape is not that of the state")
        rows = codes.reshape(-1)[book.division.slots(part)]
        members = np.arange(1, len(rows) + 1)
        if not np.isin(book.owners(rows) / members, (0, 1)).all():
            raise Coupled
        return book.decode(book.distinct(rows, rows.shape[:1], members)[0][0])

    def _operate(self, entry: Entry, args: list[Any]) -> list[Codes]:
        name, shape = operator_name(entry.operator), entry.results[0].shape
        if name == "index_put" and isinstance(args[1][0], np.ndarray):  # a mask
            name, args = "where", [args[1][0], args[2].reshape(()), args[0]]
            entry = entry._replace(operator=torch.ops.aten.where.self)
        if name in MOVES or (name == "index_put" and not args[3]):
            return [move_numbers(entry.operator, args)]  # the code of zero is 0
        if name in _COPIES and entry.results[0].dtype.is_floating_point:
            return [args[_COPIES[name]]]
        arrays = {k: arg for k, arg in enumerate(args) if isinstance(arg, np.ndarray)}
        if self.book.division.count == 1 or not math.prod(shape):
            return self._by_rows(entry, args, {}, ())
        if BITWISE.get(name, name) in ELEMENTWISE:
            return self._by_rows(
                entry, args, {k: np.broadcast_to(a, shape) for k, a in arrays.items()}, shape
            )
        if name in _PRODUCTS:
            return self._product(entry, args, name)
        if name in _REDUCTIONS or name in _SWEEPS or name == "linalg_cross":
            return self._along_axes(entry, args, name)
        if name == "native_layer_norm":
            return self._by_rows(entry, args, {0: args[0]}, shape[: -len(args[1])])
        if name in _SYSTEMS:
            batch = args[0].shape[:-2]
            ranks = {a.ndim - len(batch) if a.shape[: len(batch)] == batch else 0 for a in arrays.values()}
            if (
                batch
                and ranks <= {1, 2}
                and (1 not in ranks or len(shape) == len(batch) + 1)
                and shape[: len(batch)] == batch
            ):
                return self._by_rows(entry, args, arrays, batch)
        return self._by_rows(entry, args, {}, ())

    def _product(self, entry: Entry, args: list[Any], name: str) -> list[Codes]:
        shape, left = entry.results[0].shape, int("add" in name)
        split = {0: np.broadcast_to(args[0], shape)} if left else {}
        right = args[left + 1]
        if "bmm" in name:
            return self._by_rows(entry, args, split | {left: args[left], left + 1: right}, shape[:1])
        if right.ndim == 2 and ((right > 0) & (right % self.book.base > 0)).any():
            # The members are columns, so take the transposed product.
            turned = [*(a.T for a in split.values()), right.T, args[left].T, *args[left + 2 :]]
            return [self._by_rows(entry, turned, dict(enumerate(turned[: left + 1])), shape[1:])[0].T]
        return self._by_rows(entry, args, split | {left: args[left]}, shape[:1])

    def _along_axes(self, entry: Entry, args: list[Any], name: str) -> list[Codes]:
        inputs = np.broadcast_arrays(*args[: 2 if name == "linalg_cross" else 1])
        place, ndim = _REDUCTIONS.get(name, len(inputs)), inputs[0].ndim
        given = args[place] if place < len(args) else None
        axes = [given] if isinstance(given, int) else given
        if not (isinstance(axes, list) and axes and ndim):
            return self._by_rows(entry, args, {}, ())
        last = list(range(-len(axes), 0))
        moved = {k: np.moveaxis(x, axes, last) for k, x in enumerate(inputs)}
        args = [*args[:place], -1 if isinstance(given, int) else last, *args[place + 1 :]]
        results = self._by_rows(entry, args, moved, moved[0].shape[: -len(axes)])
        return results if name in _REDUCTIONS else [np.moveaxis(results[0], last, axes)]

    def _by_rows(
        self, entry: Entry, args: list[Any], split: dict[int, Codes], shape: Sequence[int]
    ) -> list[Codes]:
        """An operation that is separate along the leading axes ``shape`` of the ``split`` operands.

        Its other operands bear on every result. With nothing split, all of them do.
        """
        book, count = self.book, math.prod(shape)
        whole = [arg for k, arg in enumerate(args) if k not in split and isinstance(arg, np.ndarray)]
        common = book.owners(np.concatenate([[0], *(a.ravel() for a in whole)]).astype(np.int64)[None])
        if not split:
            return [codes + common[0] for codes in self._lower(entry, args, 1)]
        rows = np.hstack([codes.reshape(count, -1) for codes in split.values()])
        owners = book.owners(np.column_stack([rows, np.full(count, common[0])]))
        rows, index, owners = book.distinct(rows, shape, owners)
        args, start = list(args), 0
        for k, codes in split.items():
            args[k] = rows[:, start : start + codes.size // count].reshape(-1, *codes.shape[len(shape) :])
            start += codes.size // count
        results = self._lower(entry, args, len(rows) / count)
        return [(codes[index].T + owners).T.reshape((*shape, *codes.shape[1:])) for codes in results]

    def _lower(self, entry: Entry, args: list[Any], share: float) -> list[Codes]:
        """The results, of which this ``share`` is asked for, as codes with no member."""
        name = operator_name(entry.operator)
        inner = args[int("add" in name)].shape[-1] if name in _PRODUCTS else 1
        sizes = [arg.size for arg in args if isinstance(arg, np.ndarray)]
        self.book.spend(max([round(share * math.prod(entry.results[0].shape)) * inner, *sizes]))
        try:
            values = self._compute(
                entry, [self.book.decode(a) if isinstance(a, np.ndarray) else a for a in args]
            )
        except NotImplementedError:
            raise Unsupported(f"these arguments of {name}") from None
        pairs = zip(entry.results, values if isinstance(values, list) else [values], strict=False)
        return [self.book.encode(converted(nodes, view.dtype, name)) for view, nodes in pairs]
