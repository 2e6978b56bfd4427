"""The accuracy figures of docs/state-space.md: ``python -m benchmarks.state_space_accuracy PART``."""

from __future__ import annotations

import argparse

import numpy as np
import pandas as pd
from scipy import stats

import torchsysid as sysid
from tests.state_space_problems import STATE_SPACE, Counts, series


def gaps(count: int = 20) -> None:
    """The exact log-likelihood lost at the estimate, with 1,000 particles and 100 filter runs."""
    print("| series | method | median | worst | within 0.5 | converged |")
    for name, reference in STATE_SPACE.items():
        for method in ("gpo", "spsa"):
            lost, converged = [], 0
            for seed in range(count):
                model = reference.model()
                result = sysid.fit(model, reference.data(), method=method, max_evaluations=100, seed=seed)
                converged += result.converged and not result.unidentifiable
                lost.append(reference.gap(model))
            within = f"{sum(gap < 0.5 for gap in lost)} of {count} | {converged}"
            print(f"| {name} | {method} | {np.median(lost):.2g} | {max(lost):.2g} | {within} |", flush=True)


def published(count: int = 2000) -> None:
    """The estimate and the posterior for OMXS30, to set beside those of Dahlin and Lindsten."""
    reference = STATE_SPACE["omxs30"]
    print(sysid.fit(reference.model(), reference.data(), max_evaluations=100, seed=0))
    posterior = sysid.sample_posterior(reference.model(), reference.data(), draws=count, seed=0)
    print(posterior)
    draws = posterior.values.flatten(0, 1).numpy().T
    print("marginal modes:", *(f"{row[stats.gaussian_kde(row)(row).argmax()]:.3f}" for row in draws))


def errors(count: int = 20) -> None:
    """The least, median and largest ratio of each standard error to the exact one, under default options."""
    for name, reference in STATE_SPACE.items():
        ratios, lost = [], []
        for seed in range(count):
            model = reference.model()
            ratios.append(
                sysid.fit(model, reference.data(), seed=seed).to_frame()["stderr"]
                / np.array(reference.stderr)
            )
            lost.append(reference.gap(model))
        print(f"{name}: lost {np.median(lost):.2g} at the median, {max(lost):.2g} at worst")
        print(pd.DataFrame(ratios).agg(["min", "median", "max", "count"]).round(2), flush=True)


def coverage(count: int = 200) -> None:
    """How often the 95% intervals hold the truth, on simulated counts like the earthquakes'."""
    truth, rng, covered = np.array([0.8, 0.15, 18.0]), np.random.default_rng(0), []
    for seed in range(count):
        x = [rng.normal(0, truth[1] / np.sqrt(1 - truth[0] ** 2))]
        for _ in range(199):
            x.append(rng.normal(truth[0] * x[-1], truth[1]))
        data = series(rng.poisson(truth[2] * np.exp(x)))
        frame = sysid.fit(Counts(), data, max_evaluations=100, seed=seed).to_frame()
        covered.append((frame["lower"] <= truth) & (truth <= frame["upper"]))
    shares = np.mean(covered, axis=0)
    print(
        f"{count} records:", *(f"{name} {share:.1%}" for name, share in zip(frame.index, shares, strict=True))
    )
    print(f"mean {shares.mean():.1%} +- {np.std(np.mean(covered, axis=1)) / np.sqrt(count):.1%}")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (gaps, errors, published, coverage)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--count", type=int, help="seeds, draws or records")
    arguments = parser.parse_args()
    parts[arguments.part](*[arguments.count] if arguments.count else [])
