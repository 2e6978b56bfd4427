"""Torch's reductions and linear algebra, on NumPy arrays of nodes. Rules are named as in ``elementwise``."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import accumulate
from typing import Any

import numpy as np

from torchsysid.compiler.elementwise import ELEMENTWISE, Rule, exp, log, maximum, minimum, power, sqrt
from torchsysid.compiler.graph import (
    FALSE,
    ONE,
    TRUE,
    ZERO,
    Node,
    blend,
    const,
    equal,
    indicator,
    total,
    truth,
)

Nodes = np.ndarray


def filled(shape: Sequence[int], node: Node) -> Nodes:
    return np.full(tuple(shape), node, dtype=object)


def broadcast(rule: Rule, *args: Any) -> Nodes:
    """Apply a scalar rule to the arrays among ``args``, passing the rest as they are."""
    positions = [k for k, arg in enumerate(args) if isinstance(arg, np.ndarray)]
    arrays = np.broadcast_arrays(*(args[k] for k in positions))
    result, scalars = filled(arrays[0].shape, ZERO), list(args)
    for index in np.ndindex(result.shape):
        for k, array in zip(positions, arrays, strict=True):
            scalars[k] = array[index]
        result[index] = rule(*scalars)
    return result


def _reduce(rule: Callable[[list[Node]], Node], x: Nodes, dims: Any = None, *_: Any) -> Nodes:
    """The result lacks the reduced axes. The lowering gives it the shape that torch did."""
    dims = [dims] if isinstance(dims, int) else dims if isinstance(dims, list) and dims else range(x.ndim)
    dims = [dim % x.ndim for dim in dims] if x.ndim else []
    moved = np.moveaxis(x, dims, range(x.ndim - len(dims), x.ndim))
    result = filled(moved.shape[: x.ndim - len(dims)], ZERO)
    for index in np.ndindex(result.shape):
        result[index] = rule(list(moved[(*index, ...)].flat))
    return result


def _along(rule: Callable[[list[Node]], Any], x: Nodes, dim: int, *_: Any) -> Nodes:
    moved = np.moveaxis(np.atleast_1d(x), dim, -1)
    result = filled(moved.shape, ZERO)
    for index in np.ndindex(moved.shape[:-1]):
        result[index] = list(rule(list(moved[index])))
    return np.moveaxis(result, -1, dim)


def _extreme(pick: Rule, x: Nodes, dims: Any = None, *_: Any) -> list[Nodes]:
    def position(items: list[Node]) -> Node:
        best, found = reduce(pick, items), const(len(items) - 1)
        for k in reversed(range(len(items) - 1)):
            found = ELEMENTWISE["where"](indicator(equal(items[k], best)), const(k), found)
        return found

    return [_reduce(partial(reduce, pick), x, dims), _reduce(position, x, dims)]


def _logsumexp(items: list[Node]) -> Node:
    top = reduce(maximum, items)
    top = blend(equal(abs(top), math.inf), 0, top)
    return top + log(total(exp(item - top) for item in items))


def _log_softmax(items: list[Node]) -> list[Node]:
    normaliser = _logsumexp(items)
    return [item - normaliser for item in items]


def _norm(order: Node, items: list[Node]) -> Node:
    if order is const(math.inf):
        return reduce(maximum, map(abs, items))
    if order is const(2):
        return sqrt(total(item * item for item in items))
    return power(total(power(abs(item), order) for item in items), 1 / order)


def _variance(x: Nodes, dims: Any, correction: Node | None, *_: Any) -> Nodes:
    def rule(items: list[Node]) -> Node:
        mean = total(items) / len(items)
        spread = total((item - mean) * (item - mean) for item in items)
        return spread / (len(items) - (ONE if correction is None else correction))

    return _reduce(rule, x, dims)


def _matmul(a: Nodes, b: Nodes) -> Nodes:
    products = a * b if b.ndim == 1 else a[..., :, None, :] * np.swapaxes(b, -1, -2)[..., None, :, :]
    return _reduce(total, products, -1)


def _add_product(bias: Nodes, a: Nodes, b: Nodes, beta: Node, alpha: Node) -> Nodes:
    return broadcast(lambda u, v: beta * u + alpha * v, bias, _matmul(a, b))


def _cross(a: Nodes, b: Nodes, dim: int) -> Nodes:
    return np.roll(a, -1, dim) * np.roll(b, 1, dim) - np.roll(a, 1, dim) * np.roll(b, -1, dim)


def _cholesky(a: Nodes, upper: bool, *_: Any) -> list[Nodes]:
    factor, failed = filled(a.shape, ZERO), filled(a.shape[:-2], ZERO)
    for batch in np.ndindex(a.shape[:-2]):
        matrix, low, positive = a[batch].T if upper else a[batch], factor[batch], TRUE
        for j in range(len(matrix)):
            pivot = matrix[j, j] - total(low[j, :j] * low[j, :j])
            positive &= pivot > 0
            low[j, j] = sqrt(pivot)
            for i in range(j + 1, len(matrix)):
                low[i, j] = (matrix[i, j] - total(low[i, :j] * low[j, :j])) / low[j, j]
        failed[batch] = indicator(~positive)
    return [np.swapaxes(factor, -1, -2) if upper else factor, failed]


def _per_system(solve: Callable[[Nodes, Nodes], Nodes], a: Nodes, b: Nodes, left: bool) -> Nodes:
    if not left:
        return np.swapaxes(_per_system(solve, np.swapaxes(a, -1, -2), np.swapaxes(b, -1, -2), True), -1, -2)
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, result = np.broadcast_to(a, batch + a.shape[-2:]), np.broadcast_to(b, batch + b.shape[-2:]).copy()
    for index in np.ndindex(batch):
        result[index] = solve(a[index].copy(), result[index])
    return result


def _substitute(upper: bool, unit: bool, a: Nodes, b: Nodes) -> Nodes:
    for i in reversed(range(len(a))) if upper else range(len(a)):
        known = slice(i + 1, None) if upper else slice(i)
        for j in range(b.shape[1]):
            b[i, j] = (b[i, j] - total(a[i, known] * b[known, j])) / (ONE if unit else a[i, i])
    return b


def _eliminate(a: Nodes, b: Nodes) -> Nodes:
    rows = np.concatenate([a, b], axis=1)
    for k in range(len(a)):
        for i in range(k + 1, len(a)):
            choose = partial(blend, abs(rows[i, k]) > abs(rows[k, k]))
            rows[k], rows[i] = broadcast(choose, rows[i], rows[k]), broadcast(choose, rows[k], rows[i])
        for i in range(k + 1, len(a)):
            rows[i] = rows[i] - rows[k] * filled((), rows[i, k] / rows[k, k])
    return _substitute(True, False, rows[:, : len(a)], rows[:, len(a) :])


def _solve(a: Nodes, b: Nodes, left: bool, *_: Any) -> Nodes:
    vector = b.ndim == 1 or b.shape == a.shape[:-1]
    return _per_system(_eliminate, a, b[..., None] if vector else b, left)


def _inverse(a: Nodes, *_: Any) -> Nodes:
    return _per_system(
        _eliminate, a, np.where(np.eye(a.shape[-1]) > 0, filled((), ONE), filled((), ZERO)), True
    )


def _cross_entropy(logit: Nodes, target: Nodes, weight: Any, positive: Any, reduction: int) -> Nodes:
    if weight is not None or positive is not None or reduction:
        raise NotImplementedError
    return broadcast(lambda x, y: (1 - y) * x - ELEMENTWISE["log_sigmoid_forward"](x), logit, target)


def _layer_norm(x: Nodes, shape: list[int], weight: Nodes | None, bias: Nodes | None, eps: Node) -> Nodes:
    def rule(items: list[Node]) -> list[Node]:
        centred = [item - total(items) / len(items) for item in items]
        deviation = sqrt(total(item * item for item in centred) / len(items) + eps)
        return [item / deviation for item in centred]

    result = _along(rule, x.reshape(-1, math.prod(shape)), -1).reshape(x.shape)
    result = result if weight is None else result * weight
    return result if bias is None else result + bias


TENSORWISE: dict[str, Rule] = {
    "sum": partial(_reduce, total),
    "mean": partial(_reduce, lambda items: total(items) / len(items)),
    "prod": partial(_reduce, lambda items: reduce(operator.mul, items, ONE)),
    "var.correction": _variance,
    "std.correction": lambda *args: broadcast(sqrt, _variance(*args)),
    "amin": partial(_extreme, minimum),
    "amax": partial(_extreme, maximum),
    "min": partial(_extreme, minimum),
    "max": partial(_extreme, maximum),
    "all": partial(_reduce, lambda items: indicator(reduce(operator.and_, map(truth, items), TRUE))),
    "any": partial(_reduce, lambda items: indicator(reduce(operator.or_, map(truth, items), FALSE))),
    "logsumexp": partial(_reduce, _logsumexp),
    "linalg_vector_norm": lambda x, order, dims, *_: _reduce(partial(_norm, order), x, dims),
    "trace": lambda x: _reduce(total, np.diagonal(x)),
    "cumsum": partial(_along, accumulate),
    "cumprod": partial(_along, lambda items: accumulate(items, operator.mul)),
    "_log_softmax": partial(_along, _log_softmax),
    "_softmax": partial(_along, lambda items: map(exp, _log_softmax(items))),
    "native_layer_norm": _layer_norm,
    "binary_cross_entropy_with_logits": _cross_entropy,
    **dict.fromkeys(("dot", "vdot", "mv", "mm", "bmm"), _matmul),
    **dict.fromkeys(("addmv", "addmm", "baddbmm"), _add_product),
    "linalg_cross": _cross,
    "linalg_cholesky_ex": _cholesky,
    "linalg_solve_triangular": lambda a, b, upper, left, unit: _per_system(
        partial(_substitute, upper == left, unit), a, b, left
    ),
    "_linalg_solve_ex": _solve,
    "linalg_inv_ex": _inverse,
}
