"""Hand independent pieces of work to any ``concurrent.futures.Executor``."""

from __future__ import annotations

import os
import uuid
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, Executor, wait
from typing import TypeVar

import cloudpickle
import torch

Job = TypeVar("Job")
Outcome = TypeVar("Outcome")
_IMPORTED_BY = os.getpid()


def in_order(
    executor: Executor | None,
    function: Callable[[Job], Outcome],
    jobs: Iterable[Job],
    waiting: Callable[[], object] = lambda: None,
) -> Iterator[Outcome]:
    """``function(job)`` for each job, in order. Work that has not begun is dropped if the caller stops early.

    Without an executor, each job runs here when its outcome is asked for. With one, the function and the jobs
    travel by ``cloudpickle``, so that models defined in a script or a notebook reach the workers, and no two
    jobs share an object. ``waiting`` is called now and then until an outcome arrives. It may raise.
    """
    if executor is None:
        yield from map(function, jobs)
        return
    check_executor(executor)
    packed, jobs, futures, done = cloudpickle.dumps(function), list(jobs), [], 0
    try:
        for job in jobs:
            futures.append(executor.submit(_unpack_and_run, packed, cloudpickle.dumps(job), uuid.uuid4().hex))
        for future in futures:
            while not wait([future], timeout=0.2).done and not future.cancelled():
                waiting()
            yield cloudpickle.loads(future.result())
            done += 1
    except BrokenExecutor as error:
        warnings.warn(
            f"the executor broke, so the remaining work runs in this process: {error}", stacklevel=2
        )
    finally:
        for future in futures:
            future.cancel()
    for job in jobs[done:]:
        yield cloudpickle.loads(_unpack_and_run(packed, cloudpickle.dumps(job), ""))


def check_executor(executor: object) -> None:
    """Raise unless this is an executor or ``None``."""
    if hasattr(executor, "get_executor"):
        raise TypeError(
            "executor must be a concurrent.futures.Executor. For Dask, pass client.get_executor()"
        )
    if executor is not None and not callable(getattr(executor, "submit", None)):
        raise TypeError(
            f"executor must be a concurrent.futures.Executor, such as a ProcessPoolExecutor, not {executor!r}"
        )


def spread(
    executor: Executor | None, function: Callable[[Job], Outcome], jobs: Iterable[Job]
) -> list[Outcome]:
    """All the outcomes of ``in_order``."""
    return list(in_order(executor, function, jobs))


def _unpack_and_run(function: bytes, job: bytes, token: str) -> bytes:
    """``token`` keeps Dask from taking this call for an equal one that it is just cancelling."""
    if os.getpid() != _IMPORTED_BY:
        torch.set_num_threads(1)  # a forked worker would wait for ever for its parent's OpenMP threads
    return cloudpickle.dumps(cloudpickle.loads(function)(cloudpickle.loads(job)))  # type: ignore[no-any-return]
