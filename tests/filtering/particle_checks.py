"""Checks of single particles, which every engine and device must pass."""

import numpy as np
import scipy.stats as st
import torch
from torch import distributions as dist

import torchsysid as sysid
from tests.filtering.linear_gaussian import Adapted, B, F, H, Q, R, vector_table
from torchsysid.filtering.runs import HISTORY


def history_of(model, data, **options):
    """One filter's runs, with every particle."""
    likelihood = sysid.Problem(model, data, seed=0, **options).filter
    return likelihood.run(likelihood.request(likelihood.free.values()[None], keep=HISTORY))[1]


class Drawn(sysid.StateSpace):
    """The state is a fresh draw of ``law(one)`` at each row. ``one`` is a parameter, so that it is traced."""

    outputs = ("y",)

    def __init__(self, law):
        super().__init__()
        self.law, self.one = law, sysid.Parameter(1.0)

    def initial(self):
        return self.law(self.one)

    def transition(self, t, x):
        return self.law(self.one)

    def observe(self, t, x):
        return dist.Normal(0, 1)


def _counts(law, truth, *cases):
    return {
        f"{law.__name__}{case}": (lambda one, c=case: law(*(one * v for v in c)), truth(*case))
        for case in cases
    }


DRAWS = {
    **_counts(dist.Poisson, st.poisson, (0.02,), (3.5,), (24.9,), (25.1,), (700,)),
    "Poisson(3e13,)": (lambda one: dist.Poisson(3e13 * one), st.norm(3e13, 3e13**0.5)),
    **_counts(
        dist.Binomial,
        st.binom,
        (1, 0.3),
        (12, 0.8),
        (49, 0.5),
        (51, 0.5),
        (400, 0.93),
        (1e9, 1e-8),
        (1e12, 0.3),
    ),
    **_counts(
        dist.Gamma, lambda a, rate: st.gamma(a, scale=1 / rate), (0.1, 2), (1, 1), (4.5, 0.5), (1e8, 1)
    ),
    **_counts(dist.Normal, st.norm, (2, 3)),
    **_counts(dist.LogNormal, lambda m, s: st.lognorm(s, scale=np.exp(m)), (1, 0.5)),
    **_counts(dist.Uniform, lambda a, b: st.uniform(a, b - a), (-1, 3)),
    **_counts(dist.Laplace, st.laplace, (1, 2)),
    **_counts(dist.Cauchy, st.cauchy, (1, 2)),
    **_counts(dist.StudentT, st.t, (3, 1, 2)),
    **_counts(dist.Exponential, lambda rate: st.expon(scale=1 / rate), (4,)),
    **_counts(dist.Bernoulli, st.bernoulli, (0.2,)),
    **_counts(dist.Beta, st.beta, (0.5, 2)),
    **_counts(dist.Weibull, lambda scale, k: st.weibull_min(k, scale=scale), (2, 1.5)),
    **_counts(dist.NegativeBinomial, lambda n, p: st.nbinom(n, 1 - p), (3, 0.9)),
    "OneHotCategorical": (
        lambda one: dist.OneHotCategorical(one * torch.tensor([0.75, 0.25])).sample()[1],
        st.bernoulli(0.25),
    ),
    "MixtureSameFamily": (
        lambda one: dist.MixtureSameFamily(
            dist.Categorical(torch.tensor([0.25, 0.75])),
            dist.Uniform(torch.tensor([0.0, 1]), one * torch.tensor([1, 4]), validate_args=False),
        ),
        st.uniform(0, 4),
    ),
    "Categorical": (
        lambda one: dist.Categorical(one * torch.tensor([0.5, 0, 0.125, 0.375])),
        st.rv_discrete(values=([0, 2, 3], [0.5, 0.125, 0.375])),
    ),
}


def check_draws(name, particles, device="cpu", engine="compiled"):
    law, truth = DRAWS[name]
    data = sysid.Data({"y": [0.0, 0.0]}, time=None)
    draws = (
        history_of(Drawn(law).to(device), data, particles=particles, engine=engine)
        .history[0, :, 2]
        .cpu()
        .numpy()
    )
    tails = 10.0 ** -np.arange(2, np.log10(particles / 10))
    edges = np.unique(truth.ppf(np.concatenate([tails, np.linspace(0.05, 0.95, 19), 1 - tails])))
    edges = edges[~(truth.cdf(edges) >= 1)]
    assert np.isfinite(edges).all()
    found = np.bincount(np.searchsorted(edges, draws.ravel()), minlength=len(edges) + 1)
    assert st.chisquare(found, np.diff([0, *truth.cdf(edges), 1]) * draws.size).pvalue > 1e-5
    # Neither a particle's neighbour nor its own past tells anything about its draw.
    above = draws > truth.mean() if truth.mean() < 1e3 else draws > truth.median()
    for a, b in ((above[0], above[1]), (above[0, 1:], above[0, :-1])):
        assert abs(np.corrcoef(a, b)[0, 1]) < 5.5 / np.sqrt(particles)


def check_bookkeeping(kind, particles, device="cpu", engine="compiled", rows=9):
    """Recompute a filter's weights, likelihood and means from its states and parents, with SciPy."""
    table = vector_table(rows)
    runs = history_of(kind().to(device), sysid.Data(table), particles=particles, engine=engine)
    history, summary = runs.history[0].cpu().numpy(), runs.summary[0].cpu().numpy()
    weights, before, resamplings = np.full(particles, 1 / particles), None, 0
    for t, (log_weights, parents, *x) in enumerate(history):
        x, parents, y = np.stack(x, 1), parents.astype(int), np.array([table["a"][t], table["b"][t]])
        seen, ahead = ~np.isnan(y), np.ones(particles)
        if adapted := issubclass(kind, Adapted) and t and seen.all():
            ahead = st.multivariate_normal(y, H @ Q @ H.T + R).pdf(
                (before @ F.T + B * table["push"][t]) @ H.T
            )
        shares = weights * ahead / (weights @ ahead)
        if 1 / np.sum(shares**2) < particles / 2:
            assert np.abs(np.bincount(parents, minlength=particles) - particles * shares).max() < 1
            weights, resamplings = weights @ ahead / particles / ahead[parents], resamplings + 1
        else:
            assert (parents == np.arange(particles)).all()
        if adapted:  # with the best proposal, the weight depends on the parent alone
            weights = weights * ahead[parents]
        elif seen.any():
            weights = weights * st.multivariate_normal(y[seen], R[np.ix_(seen, seen)]).pdf(x @ H[seen].T)
        term, weights, before = np.log(weights.sum()), weights / weights.sum(), x
        np.testing.assert_allclose(np.exp(log_weights) / np.exp(log_weights).sum(), weights, rtol=1e-9)
        np.testing.assert_allclose(summary[t], [term, 1 / np.sum(weights**2), *(weights @ x)], atol=1e-9)
    assert 0 < resamplings < rows - 1
    np.testing.assert_allclose(runs.log_likelihood.item(), summary[:, 0].sum())
    return runs.log_likelihood.item()


class Epidemic(sysid.StateSpace):
    """A chain of binomial draws in substeps. The new cases of a row are reported in part."""

    outputs = ("cases",)

    def __init__(self, substeps=3, people=2000):
        super().__init__()
        self.substeps, self.people = substeps, people
        self.contact = sysid.Parameter(2.0, bounds=(0.5, 5))

    def initial(self):
        return torch.tensor([self.people - 10, 10, 5])

    def transition(self, t, x):
        susceptible, infected, cases = x[0], x[1], 0
        for _ in range(self.substeps):
            risk = 1 - torch.exp(-self.contact * infected / self.people / self.substeps)
            new = dist.Binomial(susceptible, risk).sample()
            recovered = dist.Binomial(infected, 0.7 / self.substeps).sample()
            susceptible, infected, cases = susceptible - new, infected + new - recovered, cases + new
        return torch.stack([susceptible, infected, cases + dist.Poisson(0.5).sample()])

    def observe(self, t, x):
        return dist.NegativeBinomial(20, logits=torch.log((0.6 * x[2] + 0.1) / 20))


CASES = sysid.Data({"cases": [3, 22, 60, 190, 340, 290, 120, 50]}, time=None)
