import multiprocessing
import os
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool

import pytest
import torch

import torchsysid as sysid
from tests.results.test_long_fits import DATA, outcome
from tests.results.test_state_space_results import DATA as SERIES
from tests.results.test_state_space_results import Shifted

NOTEBOOK = """
import torch
import torchsysid as sysid

SIGN = -1.0

class Cycle(sysid.ODE):
    states, t0 = ("hare", "lynx"), 1900

    def __init__(self):
        super().__init__()
        self.k = sysid.Parameter(bounds=([0.05, 1e-3, 0.05, 1e-3], [5, 1, 5, 1]))
        self.x0 = sysid.Parameter(bounds=(1, [100, 100]))

    def initial(self):
        return self.x0

    def forward(self, t, x):
        return x * torch.stack([self.k[0] + SIGN * self.k[1] * x[1], self.k[3] * x[0] - self.k[2]])
"""


@pytest.fixture(scope="module")
def cycle():
    """A class that no worker can import, like one from a script or a notebook."""
    namespace = {"__name__": "__main__"}
    exec(NOTEBOOK, namespace)
    return namespace["Cycle"]


def everything(kind, executor):
    result = sysid.fit(kind(), DATA, seed=1, executor=executor)
    intervals = [profile.interval for profile in result.profiles(["x0"], executor=executor).values()]
    return outcome(result), intervals, result.bootstrap(300, seed=0, executor=executor).draws.tolist()


@pytest.fixture(scope="module")
def pool():
    with ProcessPoolExecutor(2, mp_context=multiprocessing.get_context("spawn")) as executor:
        yield executor


def test_a_process_pool_gives_the_same_answers(cycle, pool):
    assert everything(cycle, pool) == everything(cycle, None)


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_pool_that_forks_after_torch_has_used_its_threads_does_not_hang(cycle):
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        torch.ones(10**6).exp()
        with ProcessPoolExecutor(2, mp_context=multiprocessing.get_context("fork")) as executor:
            assert everything(cycle, executor) == everything(cycle, None)
    finally:
        torch.set_num_threads(threads)


def test_a_process_pool_gives_the_same_state_space_fit(pool):
    options = {"seed": 0, "max_evaluations": 30, "particles": 200}
    remote, local = (sysid.fit(Shifted(), SERIES, executor=executor, **options) for executor in (pool, None))
    assert outcome(remote) == outcome(local)


@pytest.mark.parametrize("budget", [None, 150, 2500])
def test_threads_give_the_same_answer_under_any_budget(cycle, budget):
    with ThreadPoolExecutor(2) as executor:
        remote = sysid.fit(cycle(), DATA, seed=0, max_evaluations=budget, executor=executor)
    assert outcome(remote) == outcome(sysid.fit(cycle(), DATA, seed=0, max_evaluations=budget))


def test_a_worker_that_holds_another_model_is_noticed(pool, monkeypatch):
    from tests.problems import LynxHare

    monkeypatch.setattr(LynxHare, "t0", 1899)  # workers import the class afresh
    with pytest.raises(RuntimeError, match="differ on a worker"):
        sysid.fit(LynxHare(), DATA, seed=0, executor=pool)


class Breaking(ThreadPoolExecutor):
    """Like a process pool whose worker dies in the second job."""

    jobs = 0

    def submit(self, function, *args):
        self.jobs += 1
        return super().submit(function if self.jobs == 1 else self.died, *args)

    def died(self, *args):
        raise BrokenProcessPool("a worker died")


def test_a_broken_pool_costs_only_time(cycle):
    result = sysid.fit(cycle(), DATA, seed=0)
    with Breaking(1) as executor, pytest.warns(UserWarning, match="executor broke"):
        draws = result.bootstrap(200, seed=0, executor=executor).draws
    assert (draws == result.bootstrap(200, seed=0).draws).all()


class Sabotaged(Executor):
    """The worker that first takes the second job dies in it, with no chance to clean up."""

    def __init__(self, executor, mark):
        self.executor, self.mark, self.jobs = executor, mark, 0

    def submit(self, function, *args):
        self.jobs += 1
        mark = self.mark if self.jobs == 2 else None

        def job(*args):
            outcome = function(*args)
            if mark is not None and not mark.exists():
                mark.touch()
                os._exit(1)
            return outcome

        return self.executor.submit(job, *args)


def test_a_dask_cluster_that_loses_a_worker_gives_the_same_answers(cycle, tmp_path):
    distributed = pytest.importorskip("distributed")
    options = {
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
        "local_directory": tmp_path,
        "silence_logs": 50,
    }
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        with pytest.raises(TypeError, match="get_executor"):
            sysid.fit(cycle(), DATA, executor=client)
        answers = everything(cycle, Sabotaged(client.get_executor(), tmp_path / "killed"))
    assert (tmp_path / "killed").exists() and answers == everything(cycle, None)
