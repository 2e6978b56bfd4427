"""The optimizers on Problem's closures, with no local finish."""

import statistics

import numpy as np
import pytest
import torch

import torchsysid as sysid
from tests.problems import SMALL
from torchsysid.optim import AdaptiveRandomSearch, bounded

SEVEN = [name for name in SMALL if name != "lynx_hare"]
BUDGET = 10_000


def problem_of(name, seed, **options):
    model = SMALL[name].model()
    model.p.detach().copy_(torch.from_numpy(np.random.default_rng(seed).random(model.count) * model.upper))
    return sysid.Problem(model, SMALL[name].data(), seed=seed, **options)


def our_evaluations(name, seed):
    problem, goal = problem_of(name, seed), 1.01 * SMALL[name].loss
    optimizer = AdaptiveRandomSearch(problem.model.parameters(), seed=seed)
    while optimizer.step(problem.closure()) > goal:
        assert optimizer.evaluations < BUDGET, name
    assert problem.loss() <= goal
    return optimizer.evaluations


def pycma_evaluations(name, seed):
    cma = pytest.importorskip("cma")
    problem, rng = problem_of(name, seed), np.random.default_rng(seed)
    options = {"bounds": [0, 1], "ftarget": 1.01 * SMALL[name].loss, "maxfevals": BUDGET, "seed": seed + 1}
    return cma.fmin2(
        None,
        lambda: rng.random(problem.model.count),
        0.25,
        options | {"verbose": -9, "eval_final_mean": False},
        restarts=9,
        parallel_objective=lambda units: problem.losses(np.array(units) * problem.model.upper).tolist(),
    )[1].countevals


@pytest.mark.filterwarnings("ignore")
def test_the_search_solves_the_seven_small_problems_in_fewer_evaluations_than_pycma():
    theirs, ours = (
        statistics.geometric_mean(statistics.median(count(name, seed) for seed in range(3)) for name in SEVEN)
        for count in (pycma_evaluations, our_evaluations)
    )
    assert ours <= theirs


@pytest.mark.parametrize("seed", range(3))
def test_batches_of_rows_come_close_to_the_optimum_of_all_rows(seed):
    problem = problem_of("gasoil", seed)
    optimizer = AdaptiveRandomSearch(problem.model.parameters(), seed=seed)
    for _ in range(30):
        for batch in problem.batches(5):
            optimizer.step(problem.closure(batch))
    assert problem.loss() < 1.05 * SMALL["gasoil"].loss


def test_the_search_and_adam_can_share_a_model():
    reference = SMALL["lynx_hare"]
    model = reference.solved()
    model.x0.detach().mul_(1.5)
    model.growth.detach().mul_(0.8)
    problem = sysid.Problem(model, reference.data())
    optimizers = AdaptiveRandomSearch([model.x0], seed=0), bounded(torch.optim.Adam([model.growth], lr=0.003))
    for _ in range(150):
        for optimizer in optimizers:
            optimizer.step(problem.closure())
    assert problem.loss().item() == pytest.approx(reference.loss, rel=1e-3)
