"""Count the seeds for which the default fit reaches the known optimum: `python -m benchmarks.success`."""

from __future__ import annotations

import statistics

import torchsysid as sysid
from tests.problems import REAL, SMALL, lorenz


def row(name: str, seeds: int) -> str:
    reached, evaluations = 0, []
    for seed in range(seeds):
        reference = lorenz(seed) if name == "lorenz" else (SMALL | REAL)[name]
        slack = {"lorenz": 0, "boehm": 0.1}.get(name, 1e-3 * reference.loss)
        result = sysid.fit(reference.model(), reference.data(), seed=seed)
        reached += result.loss <= reference.loss + slack
        evaluations.append(result.evaluations)
    return f"| {name} | {reached} of {seeds} | {statistics.median(evaluations):,.0f} |"


if __name__ == "__main__":
    print("| problem | reached | median evaluations |\n|---|---|---|")
    for name in [*SMALL, *REAL, "lorenz"]:
        print(row(name, 20 if name in SMALL else 10), flush=True)
