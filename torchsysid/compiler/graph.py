"""The scalar graph: one node type, shared wherever two expressions are the same."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

#: Operations whose value is a truth value. Every other node is a float64.
CONDITIONS = frozenset(("lt", "le", "eq", "and", "or", "not", "true", "false"))
_ALWAYS_FINITE = CONDITIONS | {"const", "var", "add", "sub", "mul", "neg", "abs", "min", "max", "tanh"}
_ALWAYS_FINITE |= {"select", "blend", "sin", "cos"}
_FOLDED: dict[str, Callable[..., float]] = {"add": operator.add, "sub": operator.sub, "mul": operator.mul}


class Node:
    """An operation of ``ops.OPS`` on other nodes, a ``const`` or a ``var``. Equal nodes are one object.

    ``value`` is the number of a ``const`` and the ``(name, index)`` of a ``var``. ``risky`` says that the
    node can be infinite or NaN at ordinary inputs.
    """

    __slots__ = ("__weakref__", "args", "op", "risky", "value")

    def __init__(self, op: str, args: tuple[Node, ...], value: Any) -> None:
        self.op, self.args, self.value = op, args, value
        self.risky: bool = op not in _ALWAYS_FINITE or any(arg.risky for arg in args)

    def __add__(self, other: Operand) -> Node:
        return apply("add", self, other)

    def __radd__(self, other: float) -> Node:
        return apply("add", other, self)

    def __sub__(self, other: Operand) -> Node:
        return apply("sub", self, other)

    def __rsub__(self, other: float) -> Node:
        return apply("sub", other, self)

    def __mul__(self, other: Operand) -> Node:
        return apply("mul", self, other)

    def __rmul__(self, other: float) -> Node:
        return apply("mul", other, self)

    def __truediv__(self, other: Operand) -> Node:
        return apply("div", self, other)

    def __rtruediv__(self, other: float) -> Node:
        return apply("div", other, self)

    def __neg__(self) -> Node:
        return apply("neg", self)

    def __abs__(self) -> Node:
        return apply("abs", self)

    def __lt__(self, other: Operand) -> Node:
        return apply("lt", self, other)

    def __le__(self, other: Operand) -> Node:
        return apply("le", self, other)

    def __gt__(self, other: Operand) -> Node:
        return apply("lt", other, self)

    def __ge__(self, other: Operand) -> Node:
        return apply("le", other, self)

    def __and__(self, other: Node) -> Node:
        return other if self is TRUE else self if other is TRUE else apply("and", self, other)

    def __or__(self, other: Node) -> Node:
        return other if self is FALSE else self if other is FALSE else apply("or", self, other)

    def __invert__(self) -> Node:
        return self.args[0] if self.op == "not" else apply("not", self)

    def __bool__(self) -> bool:
        raise TypeError("a node has no truth value: use select()")


Operand = Node | float
_nodes: weakref.WeakValueDictionary[tuple[Any, ...], Node] = weakref.WeakValueDictionary()


def _intern(op: str, args: tuple[Node, ...] = (), value: Any = None) -> Node:
    key = (op, *map(id, args), repr(value) if op == "const" else value)
    node = _nodes.get(key)
    return _nodes.setdefault(key, Node(op, args, value)) if node is None else node


def const(value: Operand) -> Node:
    """A number that is written into the code."""
    return value if isinstance(value, Node) else _intern("const", value=float(value))


def var(name: str, index: int = 0) -> Node:
    """Entry ``index`` of the array ``name``, read when the code runs."""
    return _intern("var", value=(name, index))


def variables(name: str, count: int) -> list[Node]:
    """The first ``count`` entries of the array ``name``."""
    return [var(name, index) for index in range(count)]


ZERO, ONE = const(0.0), const(1.0)
TRUE, FALSE = _intern("true"), _intern("false")


def apply(op: str, *operands: Operand) -> Node:
    """The node of ``op``, simplified only in ways that keep infinities and NaN."""
    args = tuple(map(const, operands))
    first, last = args[0], args[-1]
    if op in _FOLDED and first.op == last.op == "const":
        return const(_FOLDED[op](first.value, last.value))
    if (op in ("add", "sub") and last is ZERO) or (op in ("mul", "div") and last is ONE):
        return first
    if (op == "add" and first is ZERO) or (op == "mul" and first is ONE):
        return last
    if op == "neg" and first.op in ("const", "neg"):
        return const(0.0 - first.value) if first.op == "const" else first.args[0]
    if op in ("select", "blend") and (args[1] is last or first is TRUE or first is FALSE):
        return last if first is FALSE else args[1]
    return _intern(op, args)


def select(condition: Node, yes: Operand, no: Operand) -> Node:
    """``yes`` where the condition holds and ``no`` elsewhere. The value may jump between them."""
    return apply("select", condition, yes, no)


def blend(condition: Node, yes: Operand, no: Operand) -> Node:
    """A ``select`` that solvers need not treat as a jump, as its branches meet or one is a failure."""
    return apply("blend", condition, yes, no)


def equal(left: Operand, right: Operand) -> Node:
    """The condition ``left == right``, which is false for NaN."""
    return apply("eq", left, right)


def indicator(condition: Node) -> Node:
    """1 where the condition holds, and 0 elsewhere."""
    return select(condition, ONE, ZERO)


def truth(number: Node) -> Node:
    """The condition ``number != 0``."""
    if number.op == "select" and number.args[1] is ONE and number.args[2] is ZERO:
        return number.args[0]
    if number.op == "const":
        return TRUE if number.value else FALSE
    return ~equal(number, ZERO)


def total(terms: Iterable[Node]) -> Node:
    """The sum, in up to four chains so that the processor can overlap them."""
    items = list(terms)
    if len(items) < 8:
        return sum(items, ZERO)
    a, b, c, d = (sum(items[start::4], ZERO) for start in range(4))
    return (a + b) + (c + d)


def ordered(roots: Iterable[Node], seen: set[Node] | None = None) -> list[Node]:
    """The nodes that ``roots`` need, each after its arguments. Skips those in ``seen``, and adds to it."""
    seen = set() if seen is None else seen
    order = []
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, ready = stack.pop()
        if ready:
            order.append(node)
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            stack.extend((arg, False) for arg in reversed(node.args))
    return order


def rewrite(roots: Sequence[Node], rule: Callable[[Node], Node]) -> list[Node]:
    """Rebuild ``roots`` from the leaves up, passing each rebuilt node through ``rule``."""
    new: dict[Node, Node] = {}
    for node in ordered(roots):
        new[node] = rule(apply(node.op, *(new[arg] for arg in node.args)) if node.args else node)
    return [new[root] for root in roots]


def substitute(roots: Sequence[Node], replacements: dict[Node, Node]) -> list[Node]:
    """``roots`` with some variables replaced."""
    return rewrite(roots, lambda node: replacements.get(node, node) if node.op == "var" else node)


def sources(roots: Iterable[Node]) -> dict[Node, frozenset[str]]:
    """For each node that ``roots`` need, the names of the arrays that it depends on."""
    names: dict[Node, frozenset[str]] = {}
    for node in ordered(roots):
        own = frozenset((node.value[0],) if node.op == "var" else ())
        names[node] = own.union(*(names[arg] for arg in node.args))
    return names
