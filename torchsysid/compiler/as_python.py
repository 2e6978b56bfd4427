"""Write a routine as Python on scalars, for CUDA and its simulator."""

from __future__ import annotations

from collections.abc import Sequence

from torchsysid.compiler.graph import Node
from torchsysid.compiler.ops import OPS
from torchsysid.compiler.routine import Routine, Store, schedule


def python_source(name: str, routine: Routine) -> str:
    """The routine as a Python function on scalars. It needs ``math``, ``floor`` and ``rint``."""
    lines = [f"def {name}(w, c, at):"]
    names: dict[Node, str] = {}

    def entry(array: str, index: int, looping: bool) -> str:
        place = routine.places[array]
        terms = [str(place.offset + index), *["at"] * place.moves]
        terms += [f"{place.stride} * d"] if looping and place.stride else []
        return f"{'c' if place.shared else 'w'}[{' + '.join(terms)}]"

    def write(items: Sequence[Node | Store], looping: bool) -> None:
        indent = " " * (8 if looping else 4)
        for item in items:
            if isinstance(item, Store):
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

    for before, passes, body in schedule(routine):
        write(before, False)
        if passes > 1:
            lines.append(f"    for d in range({passes}):")
        write(body, passes > 1)
    return "\n".join([*lines, "    return", ""])
