"""The random search against nine gradient methods and three metaheuristics, on four problems.

The methods are those that Panteleev and Lobanov (2020) compare. The problems are our choice and their
data are simulated, so this does not reproduce that paper's tables. Every method gets the same starts,
the same unit box and the same number of evaluations, and each gradient method gets its best step for
each problem. An evaluation is one loss on any batch of rows, with or without its gradient.

The default is a quick look. Run with --full for a comparison worth quoting.
"""

import argparse
import contextlib
import functools
import importlib.util
import time

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import torch
from scipy.optimize import differential_evolution, dual_annealing
from torch.optim import SGD, Adagrad, Adam, Adamax, NAdam, RMSprop

import torchsysid as sysid

ROWS, BATCH = 20, 5


class Kinetics(sysid.ODE):
    states, t0 = ("x1", "x2"), 0

    def __init__(self):
        super().__init__()
        self.p = sysid.Parameter(self.truth, bounds=(0, self.upper))

    def initial(self):
        return torch.tensor(self.start)


class Chain(Kinetics):
    start, truth, upper, end = (1.0, 0.0), (5.0, 1.0), 10, 1

    def forward(self, t, x):
        first, second = self.p * x
        return torch.stack([-first, first - second])


class GasOil(Kinetics):
    start, truth, upper, end = (1.0, 0.0), (12.0, 8.0, 2.0), 20, 1

    def forward(self, t, x):
        (p1, p2, p3), (x1, x2) = self.p, x
        return torch.stack([-(p1 + p3) * x1**2, p1 * x1**2 - p2 * x2])


class LotkaVolterra(Kinetics):
    start, truth, upper, end = (1.2, 1.1), (3.0, 1.0), 10, 10

    def forward(self, t, x):
        (p1, p2), (x1, x2) = self.p, x
        return torch.stack([p1 * x1 * (1 - x2), p2 * x2 * (x1 - 1)])


class EnzymeDAE(Kinetics):
    """A substrate x1 binds an enzyme in fast equilibrium, and the complex makes a product x2 that decays."""

    states, algebraic, outputs = ("x1", "x2", "bound"), ("bound",), ("x1", "x2")
    start, truth, upper, end = (1.0, 0.0, 0.0), (4.0, 0.5, 1.0), 10, 3

    def forward(self, t, x):
        (turnover, dissociation, decay), (x1, x2, bound) = self.p, x
        equilibrium = (x1 - bound) * (0.3 - bound) - dissociation * bound
        return torch.stack([-turnover * bound, turnover * bound - decay * x2, equilibrium])


class Spent(Exception):
    """The budget is spent."""


class Trace:
    """Where a run stood after how many evaluations and seconds. The losses are worked out afterwards."""

    def __init__(self, problem, budget, seed):
        self.problem, self.model, self.budget, self.seed = problem, problem.model, budget, seed
        self.start = np.random.default_rng(seed).random(len(self.model.truth))
        self.model.p.detach().copy_(torch.from_numpy(self.start * self.model.upper))
        self.marks, self.began = [(0, 0.0, self.model.p.tolist())], time.perf_counter()

    def mark(self, evaluations, values):
        if evaluations > self.budget:
            raise Spent
        self.marks.append((evaluations, time.perf_counter() - self.began, values.tolist()))

    def curve(self, least):
        """Evaluations, seconds, and by what share the lowest loss on all the data so far is too high."""
        evaluations, seconds, values = zip(*self.marks, strict=True)
        excess = np.minimum.accumulate(self.problem.losses(values).numpy()) / least - 1
        return pd.DataFrame({"evaluations": evaluations, "seconds": seconds, "excess": excess.clip(1e-4)})


def stepping(make, rows, trace):
    """Run a torch optimizer on batches of that many rows."""
    optimizer, steps = make(trace), 0
    while True:
        for batch in trace.problem.batches(rows) if rows < ROWS else [None]:
            optimizer.step(trace.problem.closure(batch))
            steps += 1
            trace.mark(getattr(optimizer, "evaluations", steps), trace.model.p)


def random_search(rows=ROWS, **options):
    def make(trace):
        return sysid.optim.AdaptiveRandomSearch(trace.model.parameters(), seed=trace.seed, **options)

    return functools.partial(stepping, make, rows)


def descent(kind, rows, options, lr):
    def make(trace):
        return sysid.optim.bounded(kind(trace.model.parameters(), lr=lr, **options))

    return functools.partial(stepping, make, rows)


def metaheuristic(search, trace):
    """Run ``search(loss, start, rng)`` on the unit box, again and again."""
    rng = np.random.default_rng(trace.seed)

    def loss(unit):
        values = unit * trace.model.upper
        trace.mark(len(trace.marks), values)
        return min(trace.problem.losses(values[None]).item(), 1e10)

    search(loss, trace.start, rng)
    while True:
        search(loss, rng.random(len(trace.start)), rng)


def evolution(loss, start, rng):
    differential_evolution(loss, [(0, 1)] * len(start), x0=start, rng=rng, polish=False)


def annealing(loss, start, rng):
    dual_annealing(loss, [(0, 1)] * len(start), x0=start, rng=rng)


def cma_es(loss, start, rng):
    import cma

    cma.fmin2(loss, start, 0.25, {"bounds": [0, 1], "verbose": -9, "seed": rng.integers(1, 2**31)})


SEARCHES = {
    "random search": random_search(),
    "random search, batches": random_search(BATCH),
    "random search, classic": random_search(classic=True),
    "differential evolution": functools.partial(metaheuristic, evolution),
    "dual annealing": functools.partial(metaheuristic, annealing),
} | ({"CMA-ES": functools.partial(metaheuristic, cma_es)} if importlib.util.find_spec("cma") else {})
GRADIENT_METHODS = {
    "SGD": (SGD, 1, {}),
    "mini-batch descent": (SGD, BATCH, {}),
    "momentum": (SGD, BATCH, {"momentum": 0.9}),
    "Nesterov": (SGD, BATCH, {"momentum": 0.9, "nesterov": True}),
    "AdaGrad": (Adagrad, BATCH, {}),
    "RMSProp": (RMSprop, BATCH, {"alpha": 0.9}),
    "Adam": (Adam, BATCH, {}),
    "Adamax": (Adamax, BATCH, {}),
    "Nadam": (NAdam, BATCH, {"betas": (0.975, 0.999)}),
}


def simulated(kind):
    """A model, its noisy data, and the least loss that they allow."""
    model, t = kind(), np.linspace(0, kind.end, ROWS + 1)[1:]
    exact, rng = sysid.simulate(model, t), np.random.default_rng(0)
    data = sysid.Data({"t": t} | {name: exact[name] + rng.normal(0, 0.01, ROWS) for name in ("x1", "x2")})
    return model, data, float(sysid.fit(model, data, method="local").loss)


def curves_of(method, task, budget, seeds):
    (model, data, least), curves = task, []
    for seed in seeds:
        trace = Trace(sysid.Problem(model, data, seed=seed), budget, seed)
        with contextlib.suppress(Spent):
            method(trace)
        curves.append(trace.curve(least))
    return curves


def summary(curves):
    """Medians over the seeds. A run that never comes within 1% counts as infinitely long."""
    hits = [curve[curve.excess <= 0.01] for curve in curves]
    costs = [hit.iloc[0, :2] if len(hit) else (np.inf, np.inf) for hit in hits]
    evaluations, seconds = np.median(costs, axis=0)
    return {
        "within 1%": sum(len(hit) > 0 for hit in hits),
        "evaluations to 1%": evaluations,
        "ms to 1%": 1e3 * seconds,
        "final excess, %": 100 * np.median([curve.excess.iloc[-1] for curve in curves]),
    }


def compare(task, budget, seeds, steps):
    """Each method's curves. A gradient method's step is chosen on the very runs that are shown."""
    for method in (*SEARCHES.values(), descent(Adam, BATCH, {}, 0.01)):
        curves_of(method, task, 2, [0])  # so that no method's time has imports or compilation in it
    results = {name: curves_of(method, task, budget, seeds) for name, method in SEARCHES.items()}
    for name, setting in GRADIENT_METHODS.items():
        tried = {lr: curves_of(descent(*setting, lr), task, budget, seeds) for lr in steps}
        merit = {lr: summary(curves) for lr, curves in tried.items()}
        lr = min(steps, key=lambda lr: (merit[lr]["evaluations to 1%"], merit[lr]["final excess, %"]))
        results[f"{name} (lr {lr:g})"] = tried[lr]
    return results


def plot(results, axes):
    for axis, cost in zip(axes, ("evaluations", "seconds"), strict=True):
        for index, (name, curves) in enumerate(results.items()):
            grid = np.geomspace(curves[0][cost].iloc[-1] / 300, curves[0][cost].iloc[-1], 200)
            held = [curve.excess.to_numpy()[curve[cost].searchsorted(grid, "right") - 1] for curve in curves]
            style = {"color": f"C{index % 10}", "linestyle": "-" if name in SEARCHES else ":"}
            axis.loglog(grid, np.median(held, axis=0), label=name.partition(" (")[0], **style)
        axis.set(xlabel=cost, ylabel="loss / least loss - 1")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--full", action="store_true", help="5 seeds, 1,000 evaluations and 7 steps to try")
    if parser.parse_args().full:
        budget, seeds, steps = 1000, range(5), (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1)
    else:
        budget, seeds, steps = 150, range(1), (0.01, 0.1)
    figure, axes = plt.subplots(2, 4, figsize=(17, 8), layout="constrained")
    for kind, column in zip((Chain, GasOil, LotkaVolterra, EnzymeDAE), axes.T, strict=True):
        results = compare(simulated(kind), budget, seeds, steps)
        table = pd.DataFrame([summary(curves) for curves in results.values()], index=list(results))
        print(f"\n{kind.__name__}: medians of {len(seeds)} runs of {budget} evaluations")
        print(table.to_string(float_format="{:,.2f}".format).replace("inf", "  -"), flush=True)
        plot(results, column)
        column[0].set_title(kind.__name__)
    figure.legend(*axes[0, 0].get_legend_handles_labels(), loc="outside right center")
    figure.savefig("compare_optimizers.png", dpi=120)
    print("\nSaved the plot as compare_optimizers.png")


if __name__ == "__main__":
    main()
