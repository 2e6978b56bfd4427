"""The random search alone, to within 1% of the optimum"""

from __future__ import annotations

import contextlib
import statistics
import warnings
from functools import partial

import numba
import numpy as np
import torch
from scipy.integrate import odeint
from scipy.optimize import differential_evolution

import torchsysid as sysid
from benchmarks import plain_models
from benchmarks.harness import Row, duration, timed
from tests.problems import SMALL, GasOil

SEEDS, BUDGET = 5, 10_000
PROBLEMS = [name for name in SMALL if name != "lynx_hare"]
EXPERIMENTS, BATCH = 1000, 32


class Done(Exception):
    """Ends a peer's run at the very evaluation that reaches the goal."""


def random_start(model, seed):
    model.p.detach().copy_(torch.from_numpy(np.random.default_rng(seed).random(model.count) * model.upper))


def our_search(problem, goal, seed):
    random_start(problem.model, seed)
    optimizer, closure = (
        sysid.optim.AdaptiveRandomSearch(problem.model.parameters(), seed=seed),
        problem.closure(),
    )
    while optimizer.step(closure) > goal and optimizer.evaluations < BUDGET:
        pass
    return optimizer.evaluations


def pycma(loss, n, seed):
    """Restarts from random points with a doubled population, as its authors advise."""
    import cma

    rng = np.random.default_rng(seed)
    cma.fmin2(
        loss, lambda: rng.random(n), 0.25, {"bounds": [0, 1], "verbose": -9, "seed": seed + 1}, restarts=9
    )


def evolution(loss, n, seed):
    """Restarts whenever its population has collapsed."""
    rng = np.random.default_rng(seed)
    while True:
        differential_evolution(loss, [(0, 1)] * n, rng=rng, tol=1e-3, polish=False)


def peer_search(search, slope, model, data, goal, seed):
    times, y = np.append(0, data.times), np.column_stack([data.column(state) for state in model.states])
    evaluations = 0

    def loss(unit):
        nonlocal evaluations
        evaluations += 1
        x = odeint(slope, model.start, times, (unit * model.upper,), tfirst=True)
        value = ((x[1:] - y) ** 2).sum()
        if value <= goal or evaluations >= BUDGET:
            raise Done
        return value if value < 1e30 else 1e30

    with warnings.catch_warnings(action="ignore"), contextlib.suppress(Done):
        search(loss, model.count, seed)
    return evaluations


def medians(search):
    """The median seconds and evaluations over the seeds."""
    return np.median([timed(partial(search, seed)) for seed in range(SEEDS)], axis=0).tolist()


def compare(name):
    """Our medians and each peer's, and the time of our first run with the making of its ``Problem``."""
    reference = SMALL[name]
    model, data, goal = reference.model(), reference.data(), 1.01 * reference.loss
    first, _ = timed(lambda: our_search(sysid.Problem(model, data), goal, 0))
    results = {"ours": medians(partial(our_search, sysid.Problem(model, data), goal))}
    slope = getattr(plain_models, name)
    compiled = numba.njit(slope, error_model="numpy")
    compiled(0.0, np.ones(len(model.start)), np.ones(model.count))
    for peer, search in (("pycma", pycma), ("differential evolution", evolution)):
        for label, function in (("`odeint`", slope), ("`odeint` with a Numba right-hand side", compiled)):
            results[f"{peer} over {label}"] = medians(
                partial(peer_search, search, function, model, data, goal)
            )
    return results, first


def small_problems():
    rows, everything = [], []
    for name in PROBLEMS:
        results, first = compare(name)
        everything.append(results)
        peer = min((peer for peer in results if peer.endswith("`")), key=lambda peer: results[peer][0])
        counts = (
            results[who][1] for who in ("ours", "pycma over `odeint`", "differential evolution over `odeint`")
        )
        note = "{:,.0f} evaluations; pycma {:,.0f}, differential evolution {:,.0f}".format(*counts)
        rows.append(
            Row(
                name, peer, results["ours"][0], results[peer][0], None, f"{note}; first run {duration(first)}"
            )
        )
    means = {
        who: np.exp(np.log([each[who] for each in everything]).mean(axis=0)).tolist() for who in everything[0]
    }
    seconds, evaluations = means.pop("ours")
    for peer, (their_seconds, theirs) in means.items():
        note = f"{evaluations:,.0f} evaluations against {theirs:,.0f}"
        target = None if "Numba" in peer else 20
        rows.append(
            Row(f"geometric mean of the medians of {SEEDS} seeds", peer, seconds, their_seconds, target, note)
        )
    return rows


class Cracking(GasOil):
    inputs = ("feed",)

    def initial(self, u):
        return torch.stack([u[0], 0 * u[0]])

    def forward(self, t, x, u):
        return super().forward(t, x)


def many_experiments():
    """Gas oil cracking from 1,000 different feeds, each measured at ten times of its own."""
    rng, model = np.random.default_rng(0), Cracking()
    table = {
        "experiment": np.repeat(np.arange(EXPERIMENTS), 10),
        "t": np.sort(rng.uniform(0, 1, (EXPERIMENTS, 10))).ravel(),
        "feed": np.repeat(rng.uniform(0.5, 2, EXPERIMENTS), 10),
    }
    model.p.detach().copy_(torch.tensor([12.0, 8.0, 2.0]))
    exact = sysid.simulate(model, sysid.Data(table))
    data = sysid.Data(table | {name: exact[name] + rng.normal(0, 0.02, len(exact)) for name in model.states})
    return model, data, 1.01 * float(sysid.fit(model, data, method="local").loss)


def time_to_goal(model, data, goal, size, seed):
    """The check on all the data is not timed, on either side."""
    random_start(model, seed)
    problem, seconds = sysid.Problem(model, data, seed=seed), 0.0
    optimizer = sysid.optim.AdaptiveRandomSearch(model.parameters(), seed=seed)
    while optimizer.evaluations < BUDGET:
        for batch in problem.batches(size) if size else [None]:
            seconds += timed(partial(optimizer.step, problem.closure(batch)))[0]
            if problem.loss() <= goal:
                return seconds, optimizer.evaluations * (size or EXPERIMENTS)
    return np.inf, np.inf


def mini_batches():
    task = many_experiments()
    (ours, solves), (whole, all_solves) = (
        map(statistics.median, zip(*(time_to_goal(*task, size, seed) for seed in range(SEEDS)), strict=True))
        for size in (BATCH, None)
    )
    note = f"{solves:,.0f} solves against {all_solves:,.0f}; medians of {SEEDS} seeds"
    return Row(
        f"{EXPERIMENTS:,} experiments in batches of {BATCH}",
        "the same on the whole data",
        ours,
        whole,
        5,
        note,
    )


def run() -> list[Row]:
    return [*small_problems(), mini_batches()]
