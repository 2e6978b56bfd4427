"""Write routines as LLVM code on vectors of lanes."""

from __future__ import annotations

import struct
from collections.abc import Mapping, Sequence

from torchsysid.compiler.graph import Node
from torchsysid.compiler.ops import OPS
from torchsysid.compiler.routine import Routine, Store, schedule

#: LLVM's time grows with the square of a basic block's length, so code is cut after this many lines.
LINES_IN_A_BLOCK = 400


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
        for number, (before, passes, body) in enumerate(schedule(self.routine, _expanded)):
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

    def _write(self, items: Sequence[Node | Store], d: str | None) -> None:
        for item in items:
            if len(self.lines) - self.block_start > LINES_IN_A_BLOCK:
                self._cut()
            for arg in (item.value,) if isinstance(item, Store) else item.args:
                if arg not in self.names:
                    self._read(arg, d)
            if isinstance(item, Store):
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
