"""Gaussian elimination in which every lane picks its own pivots."""

from __future__ import annotations

from torchsysid.compiler.lanes import Workspace, any_of, where
from torchsysid.ode.kernel.layout import Layout

#: A row takes the pivot row's place only if its entry is this much larger, so that most blocks need no swap.
SWAP_ABOVE = 8.0


def factor(m: Layout, w: Workspace) -> bool:
    """Factor the matrix in ``lu`` in place. Returns whether any lane swapped rows.

    Each row is compared with the pivot row just before it is eliminated (pairwise pivoting), so a swap is a
    choice between two values and needs no indexing by lane. Zeros below the diagonal cost nothing.
    """
    swapped = False
    for k in range(m.n):
        pivot = m.lu + k * m.n
        for i in range(k + 1, m.n):
            row = m.lu + i * m.n
            swap = abs(w[row + k]) > SWAP_ABOVE * abs(w[pivot + k])
            w[m.swaps + k * m.n + i] = where(swap, 1.0, 0.0)
            if any_of(swap):
                swapped = True
                for j in range(k, m.n):
                    upper, lower = w[pivot + j], w[row + j]
                    w[pivot + j] = where(swap, lower, upper)
                    w[row + j] = where(swap, upper, lower)
            if any_of(abs(w[row + k]) > 0.0):
                multiple = where(w[row + k] == 0.0, 0.0, w[row + k] / w[pivot + k])
                w[row + k] = multiple
                for j in range(k + 1, m.n):
                    w[row + j] -= multiple * w[pivot + j]
        w[pivot + k] = 1.0 / w[pivot + k]
    return swapped


def solve(m: Layout, w: Workspace, swapped: bool, at: int) -> None:
    """Replace the ``n`` entries from ``at`` on by the solution of the factored system."""
    for k in range(m.n):
        top = w[at + k]
        for i in range(k + 1, m.n):
            below = w[at + i]
            if swapped:
                swap = w[m.swaps + k * m.n + i] > 0.0
                top, below = where(swap, below, top), where(swap, top, below)
            w[at + i] = below - w[m.lu + i * m.n + k] * top
        w[at + k] = top
    for k in range(m.n - 1, -1, -1):
        value = w[at + k] * w[m.lu + k * m.n + k]
        w[at + k] = value
        for i in range(k):
            w[at + i] -= w[m.lu + i * m.n + k] * value
