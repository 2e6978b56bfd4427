"""Routines that solve a Rosenbrock step's linear systems on the nonzeros of their matrix alone.

They do the arithmetic of ``kernel.linear`` in the same order, for a matrix that needs no swap of rows.
"""

from __future__ import annotations

from collections.abc import Iterable

from torchsysid.compiler.graph import ZERO, Node, blend, var
from torchsysid.compiler.routine import Block, stores

#: The most multiplications that are written out.
MOST_PRODUCTS = 5000


def eliminate(n: int, nonzeros: Iterable[tuple[int, int]]) -> tuple[Block, Block] | None:
    """The blocks of FACTOR and SOLVE for a Jacobian with these entries, or None if they would be too long."""
    rows: list[dict[int, Node]] = [{} for _ in range(n)]
    for i, j in nonzeros:
        rows[i][j] = -var("jacobian", i * n + j)
    for i, row in enumerate(rows):
        row[i] = row.get(i, ZERO) + var("mass", i) * var("gate")
    largest, products = ZERO, 0
    for k, pivot in enumerate(rows):
        right = sorted(j for j in pivot if j > k)
        for row in (row for row in rows[k + 1 :] if k in row):
            row[k] = row[k] / pivot[k]
            largest = blend(abs(row[k]) > largest, abs(row[k]), largest)
            for j in right:
                row[j] = row.get(j, ZERO) - row[k] * pivot[j]
            products += 1 + len(right)
        largest = blend(abs(pivot[k]) <= 0, 1e300, largest)
        pivot[k] = 1 / pivot[k]
        if products > MOST_PRODUCTS:
            return None
    factors = [("lu", i * n + j, value) for i, row in enumerate(rows) for j, value in sorted(row.items())]

    x = [var("out", i) for i in range(n)]
    for i in range(n):
        for k in sorted(k for k in rows[i] if k < i):
            x[i] -= var("lu", i * n + k) * x[k]
    for i in reversed(range(n)):
        for k in sorted((k for k in rows[i] if k > i), reverse=True):
            x[i] -= var("lu", i * n + k) * x[k]
        x[i] *= var("lu", i * n + i)
    return Block([*factors, ("out", 0, largest)]), Block(stores("out", x))
