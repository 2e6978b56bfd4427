"""Two processes of one core each, against one such process

Run it with ``--cores 2``.
"""

from __future__ import annotations

import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context

import numpy as np
import torch
import torch.distributed as dist

import torchsysid as sysid
from benchmarks.harness import Row, side_by_side
from tests.problems import REAL, SMALL, Theophylline

PEER = "one process"


def search(experiments, rank=0, ranks=1, meeting=None):
    """Seconds for a step of the random search, on this rank's share of the experiments."""
    if meeting:
        dist.init_process_group("gloo", f"file://{meeting}", rank=rank, world_size=ranks)
    t, count = np.linspace(0, 24, 11), experiments // ranks
    table = {"experiment": np.arange(count).repeat(len(t)), "t": np.tile(t, count), "dose": 4}
    data = sysid.Data(table | {"conc": np.tile(8 * (np.exp(-0.08 * t) - np.exp(-1.5 * t)), count)})
    problem = sysid.Problem(Theophylline(), data)
    optimizer = sysid.optim.AdaptiveRandomSearch(problem.model.parameters(), seed=0)
    optimizer.step(problem.closure())
    start = time.perf_counter()
    for _ in range(20):
        optimizer.step(problem.closure())
    seconds = (time.perf_counter() - start) / 20
    if meeting:
        dist.barrier()
        dist.destroy_process_group()
    return seconds


def sharded(pool, experiments):
    with tempfile.TemporaryDirectory() as folder:
        futures = [pool.submit(search, experiments, rank, 2, f"{folder}/meeting") for rank in (0, 1)]
        seconds = max(future.result() for future in futures)
    return Row(
        f"a step of the search on {experiments:,} experiments, sharded", PEER, seconds, search(experiments)
    )


def spread(pool, work, call):
    return Row(f"{work}, with `executor=`", PEER, *side_by_side(partial(call, executor=pool), call, rounds=2))


def fit(reference, **options):
    return sysid.fit(reference.model(), reference.data(), seed=0, **options)


def run() -> list[Row]:
    torch.set_num_threads(1)
    with ProcessPoolExecutor(2, get_context("spawn"), torch.set_num_threads, (1,)) as pool:
        return [
            *(sharded(pool, experiments) for experiments in (10, 100, 10_000)),
            spread(pool, "the fit of lynx and hare", partial(fit, SMALL["lynx_hare"])),
            spread(pool, "Boehm's fit", partial(fit, REAL["boehm"])),
            spread(
                pool, "a bootstrap of 2,000 for Boehm", partial(fit(REAL["boehm"]).bootstrap, 2000, seed=0)
            ),
        ]
