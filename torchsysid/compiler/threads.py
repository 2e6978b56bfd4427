"""Run a kernel on as many threads as torch may use, and stop it on Ctrl-C."""

from __future__ import annotations

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache

import numpy as np
import torch

#: Seconds of work below which waking another thread costs more than it gains.
WORTH_A_THREAD = 1e-4
#: Seconds of work that the calling thread may do itself, deaf to Ctrl-C.
UNINTERRUPTED = 0.25

Task = Callable[[int, int, int], None]


def run(task: Task, count: int, expected: float, longest: float) -> None:
    """Call ``task(first, stop, flag)`` so as to cover ``range(count)``, in any order.

    ``flag`` is the address of an integer that turns nonzero when the task should return early.
    ``expected`` and ``longest`` are rough seconds for the whole range: usually, and at worst.
    """
    flag = np.zeros(1, dtype=np.int64)
    address = flag.ctypes.data
    threads = max(1, min(torch.get_num_threads(), count, int(expected / WORTH_A_THREAD)))
    if threads == 1 and longest < UNINTERRUPTED:
        task(0, count, address)
        return
    size = -(-count // (threads * min(8, max(1, int(expected / threads / WORTH_A_THREAD)))))
    starts = iter(range(0, count, size))

    def work() -> None:
        for first in starts:
            if not flag[0]:
                task(first, min(first + size, count), address)

    helps = longest * size / count < UNINTERRUPTED
    futures = []
    try:
        futures += [_pool(os.getpid()).submit(work) for _ in range(threads - helps)]
        if helps:
            work()
        for future in futures:
            if not (helps and future.cancel()):
                future.result()
    except BaseException:
        flag[0] = 1
        wait(futures)  # they still write into the caller's arrays
        raise


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One pool a process, because a forked child has none of its parent's threads."""
    return ThreadPoolExecutor(max(os.cpu_count() or 1, torch.get_num_threads()), "torchsysid")
