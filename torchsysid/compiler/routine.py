"""A routine is a graph with a place in memory for each variable. This writes one as LLVM or Python.

Every routine has the arguments ``(w, c, at)``: a workspace whose entries are lanes, an array of constants
that all lanes share, and an offset into the workspace that the caller chooses.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from torchsysid.compiler.graph import Node, ordered, rewrite, sources
from torchsysid.compiler.ops import OPS

#: LLVM's time grows with the square of a basic block's length, so code is cut after this many lines.
LINES_IN_A_BLOCK = 400


class Place(NamedTuple):
    """Entry k of an array lies at ``offset + k + stride * d`` in pass d of a loop, plus ``at`` if ``moves``."""

    offset: int
    stride: int = 0
    moves: bool = False
    shared: bool = False  # in ``c`` rather than in ``w``


class Block(NamedTuple):
    """Stores ``(array, entry, value)``, made ``passes`` times. It must not read what it has stored."""

    stores: Sequence[tuple[str, int, Node]]
    passes: int = 1


class Routine(NamedTuple):
    """Blocks that run in order. A later one may read what an earlier one stored."""

    blocks: Sequence[Block]
    places: Mapping[str, Place]


class _Store(NamedTuple):
    array: str
    entry: int
    value: Node


def stores(array: str, values: Sequence[Node], start: int = 0) -> list[tuple[str, int, Node]]:
    """The stores that put ``values`` into consecutive entries."""
    return [(array, start + k, value) for k, value in enumerate(values)]


def _schedule(
    routine: Routine, rule: Callable[[Node], Node] | None = None
) -> Iterator[tuple[list[Node], int, list[Node | _Store]]]:
    """For each block: what is computed once before its loop, the passes, and the body of the loop."""
    seen: set[Node] = set()
    for block in routine.blocks:
        values = [value for _, _, value in block.stores]
        values = rewrite(values, rule) if rule else values
        if not block.passes or not values:
            continue
        before: list[Node] = []
        inside = seen
        if block.passes > 1:
            varying = {name for name, place in routine.places.items() if place.stride}
            before = ordered((node for node, names in sources(values).items() if not names & varying), seen)
            inside = set(seen)
        body: list[Node | _Store] = []
        for (array, entry, _), value in zip(block.stores, values, strict=True):
            body += [*ordered([value], inside), _Store(array, entry, value)]
        if block.passes == 1:  # a later loop must read its own pass of these arrays
            varying = {name for name, place in routine.places.items() if place.stride}
            seen -= {node for node, names in sources(values).items() if names & varying}
        yield before, block.passes, body


def python_source(name: str, routine: Routine) -> str:
    """The routine as a Python function on scalars. It needs ``math``, ``floor`` and ``rint``."""
    lines = [f"def {name}(w, c, at):"]
    names: dict[Node, str] = {}

    def entry(array: str, index: int, looping: bool) -> str:
        place = routine.places[array]
        terms = [str(place.offset + index), *["at"] * place.moves]
        terms += [f"{place.stride} * d"] if looping and place.stride else []
        return f"{'c' if place.shared else 'w'}[{' + '.join(terms)}]"

    def write(items: Sequence[Node | _Store], looping: bool) -> None:
        indent = " " * (8 if looping else 4)
        for item in items:
            if isinstance(item, _Store):
                lines.append(f"{indent}{entry(item.array, item.entry, looping)} = {names[item.value]}")
            elif item.op == "const":
                names[item] = f"({item.value!r})".replace("inf", "math.inf").replace("nan", "math.nan")
            else:
                names[item] = f"v{len(lines)}"
                if item.op == "var":
                    code = entry(item.value[0], item.value[1], looping)
                else:
                    code = OPS[item.op].python.format(*(names[arg] for arg in item.args))
                lines.append(f"{indent}{names[item]} = {code}")

    for before, passes, body in _schedule(routine):
        write(before, False)
        if passes > 1:
            lines.append(f"    for d in range({passes}):")
        write(body, passes > 1)
    return "\n".join([*lines, "    return", ""])


def llvm_source(routines: Mapping[str, Routine], width: int) -> str:
    """A module with each routine as a function on vectors of ``width`` lanes."""
    declarations: set[str] = set()
    functions = [_Function(routine, width, declarations).text(name) for name, routine in routines.items()]
    attributes = f'attributes #0 = {{ nounwind "min-legal-vector-width"="{64 * width}" }}'
    return "\n".join([*functions, *sorted(declarations), attributes])


def _expanded(node: Node) -> Node:
    native = OPS[node.op].native if node.op in OPS else None
    return native(*node.args) if callable(native) else node


class _Function:
    def __init__(self, routine: Routine, width: int, declarations: set[str]) -> None:
        self.routine, self.width, self.declarations = routine, width, declarations
        self.vector = f"<{width} x double>"
        self.types = {
            "v": self.vector,
            "m": f"<{width} x i1>",
            "i": f"<{width} x i64>",
            "suffix": f"v{width}f64",
        }
        self.lines: list[str] = []
        self.names: dict[Node, str] = {}
        self.bases: dict[tuple[bool, int], str] = {}
        self.label, self.block_start = "b0", 0
        self.loaded: list[Node] = []  # in this basic block, of those that can be loaded again

    def text(self, name: str) -> str:
        self.lines += ["b0:", f"%moved = getelementptr {self.vector}, ptr %w, i64 %at"]
        self.lines.append("%never = icmp eq i64 %at, -9223372036854775808")
        for number, (before, passes, body) in enumerate(_schedule(self.routine, _expanded)):
            self._write(before, None)
            if passes == 1:
                self._write(body, None)
                continue
            loop, d = f"loop{number}", f"%d{number}"
            self.lines += [f"br label %{loop}", f"{loop}:"]
            self.lines.append(f"{d} = phi i64 [0, %{self.label}], [{d}.next, %{loop}.end]")
            self.bases = {}
            self._write(body, d)
            self.label = label = f"after{number}"
            self.lines += [f"br label %{loop}.end", f"{loop}.end:"]
            self.lines += [f"{d}.next = add i64 {d}, 1", f"{d}.more = icmp slt i64 {d}.next, {passes}"]
            self.lines += [f"br i1 {d}.more, label %{loop}, label %{label}", f"{label}:"]
        head = f"define void @{name}(ptr noalias %w, ptr noalias %c, i64 %at) #0 {{"
        return "\n".join([head, *self.lines, "br label %done", "done:", "ret void", "}"])

    def _add(self, code: str) -> str:
        name = f"%v{len(self.lines)}"
        self.lines.append(f"{name} = {code}")
        return name

    def _address(self, array: str, entry: int, d: str | None) -> str:
        place = self.routine.places[array]
        if place.shared:
            return self._add(f"getelementptr double, ptr %c, i64 {place.offset + entry}")
        base = "%moved" if place.moves else "%w"
        if d and place.stride:
            key = (place.moves, place.stride)
            if key not in self.bases:
                self.bases[key] = self._add(
                    f"getelementptr [{place.stride} x {self.vector}], ptr {base}, i64 {d}"
                )
            base = self.bases[key]
        return self._add(f"getelementptr {self.vector}, ptr {base}, i64 {place.offset + entry}")

    def _write(self, items: Sequence[Node | _Store], d: str | None) -> None:
        for item in items:
            if len(self.lines) - self.block_start > LINES_IN_A_BLOCK:
                self._cut()
            for arg in (item.value,) if isinstance(item, _Store) else item.args:
                if arg not in self.names:
                    self._read(arg, d)
            if isinstance(item, _Store):
                address = self._address(item.array, item.entry, d)
                self.lines.append(f"store {self.vector} {self.names[item.value]}, ptr {address}, align 8")
            elif item.op == "const":
                self.names[item] = f"splat (double 0x{struct.pack('>d', item.value).hex()})"
            elif item.op == "var":
                self._read(item, d)
            else:
                self.names[item] = self._operation(item.op, [self.names[arg] for arg in item.args])

    def _cut(self) -> None:
        """Start a new basic block, behind a branch that LLVM cannot remove. It loads its parameters anew."""
        self.block_start, self.label = len(self.lines), f"b{len(self.lines)}"
        self.lines += [f"br i1 %never, label %done, label %{self.label}", f"{self.label}:"]
        while self.loaded:
            self.names.pop(self.loaded.pop(), None)

    def _read(self, variable: Node, d: str | None) -> None:
        array, entry = variable.value
        self.names[variable] = self._load(array, entry, d)
        if array == "p" or self.routine.places[array].shared:
            self.loaded.append(variable)

    def _load(self, array: str, entry: int, d: str | None) -> str:
        address = self._address(array, entry, d)
        if not self.routine.places[array].shared:
            return self._add(f"load {self.vector}, ptr {address}, align 8")
        first = self._add(
            f"insertelement {self.vector} poison, double {self._add(f'load double, ptr {address}')}, i32 0"
        )
        return self._add(
            f"shufflevector {self.vector} {first}, {self.vector} poison, <{self.width} x i32> zeroinitializer"
        )

    def _operation(self, op: str, args: list[str]) -> str:
        native = OPS[op].native
        if isinstance(native, str):
            name = f"%v{len(self.lines)}"
            self.lines.append(native.format(*args, r=name, **self.types))
            if "@llvm." in native:
                intrinsic = native.partition("@")[2].partition("(")[0].format(**self.types)
                self.declarations.add(
                    f"declare {self.vector} @{intrinsic}({', '.join([self.vector] * len(args))})"
                )
            return name
        self.declarations.add(f"declare double @{op}({', '.join(['double'] * len(args))})")
        result = "poison"
        for lane in range(self.width):
            scalars = [
                f"double {self._add(f'extractelement {self.vector} {arg}, i32 {lane}')}" for arg in args
            ]
            value = self._add(f"call double @{op}({', '.join(scalars)})")
            result = self._add(f"insertelement {self.vector} {result}, double {value}, i32 {lane}")
        return result
