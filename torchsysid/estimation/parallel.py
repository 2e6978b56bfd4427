"""Hand independent pieces of work to any ``concurrent.futures.Executor``."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, wait
from typing import TypeVar

import cloudpickle

Job = TypeVar("Job")
Outcome = TypeVar("Outcome")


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
    packed, futures = cloudpickle.dumps(function), []
    try:
        for job in jobs:
            futures.append(executor.submit(_unpack_and_run, packed, cloudpickle.dumps(job)))
        for future in futures:
            while not wait([future], timeout=0.2).done and not future.cancelled():
                waiting()
            yield cloudpickle.loads(future.result())
    finally:
        for future in futures:
            future.cancel()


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


def _unpack_and_run(function: bytes, job: bytes) -> bytes:
    return cloudpickle.dumps(cloudpickle.loads(function)(cloudpickle.loads(job)))  # type: ignore[no-any-return]
