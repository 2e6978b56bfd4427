"""``sample_posterior`` against posteriors that are known in closed form or on a grid."""

import io
import multiprocessing
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest
import torch
from scipy import stats
from torch.distributions import Gamma, LogNormal, MultivariateNormal, Normal, Poisson, Uniform

import torchsysid as sysid
from tests.state_space_problems import Level, level_likelihood, series
from torchsysid.estimation.progress import Bar

TIMES = np.arange(1.0, 9.0)
RAMP = 2 + 0.5 * TIMES + np.random.default_rng(0).normal(0, 0.4, len(TIMES))
DESIGN = np.column_stack([np.ones_like(TIMES), TIMES])
WALK = (
    1120 + np.random.default_rng(1).normal(0, 60, 25).cumsum() + np.random.default_rng(2).normal(0, 100, 25)
)


class Line(sysid.ODE):
    """y = p[0] + p[1] t, so that least squares is linear regression."""

    states = ("y",)
    t0 = 0

    def __init__(self, **options):
        super().__init__()
        self.p = sysid.Parameter([1.0, 1.0], **{"bounds": (-20, 20), **options})

    def initial(self):
        return self.p[:1]

    def forward(self, t, x):
        return self.p[1:]


class Rate(sysid.ODE):
    states = ("y",)
    t0 = 0

    def __init__(self, **options):
        super().__init__()
        self.rate = sysid.Parameter(1.0, **options)

    def initial(self):
        return self.rate[None]

    def forward(self, t, x):
        return 0 * x

    def observe(self, t, x):
        return Poisson(x)


def ramp(**options):
    return sysid.Data({"t": TIMES, "y": RAMP}, **options)


def assert_follows(posterior, entry, cdf):
    """The draws' distribution function is within four Monte Carlo errors of ``cdf`` at five levels."""
    ess = posterior.to_frame()["ess"].iloc[entry]
    assert posterior.converged and ess > 300
    ranks = cdf(posterior.values[..., entry].numpy().ravel())
    for level in (0.05, 0.25, 0.5, 0.75, 0.95):
        assert np.mean(ranks < level) == pytest.approx(level, abs=4 * np.sqrt(level * (1 - level) / ess))


def test_an_unknown_variance_is_integrated_out():
    posterior = sysid.sample_posterior(Line(), ramp(), draws=3000, seed=0)
    estimate, (sse,), *_ = np.linalg.lstsq(DESIGN, RAMP)
    errors = np.sqrt(sse / 6 * np.diag(np.linalg.inv(DESIGN.T @ DESIGN)))
    assert posterior.samples["p"].shape == (4, 3000, 2)
    for k in range(2):
        assert_follows(posterior, k, stats.t(6, estimate[k], errors[k]).cdf)


@pytest.mark.parametrize(
    "prior",
    [Normal(0.0, 0.2), MultivariateNormal(torch.zeros(2), 0.04 * torch.eye(2))],
    ids=["each", "joint"],
)
def test_a_known_sd_and_a_prior_far_from_the_fit_give_the_conjugate_posterior(prior):
    posterior = sysid.sample_posterior(Line(bounds=None, prior=prior), ramp(sd={"y": 0.4}), seed=0)
    covariance = np.linalg.inv(DESIGN.T @ DESIGN / 0.16 + np.eye(2) / 0.04)
    mean = covariance @ DESIGN.T @ RAMP / 0.16
    for k in range(2):
        assert_follows(posterior, k, stats.norm(mean[k], np.sqrt(covariance[k, k])).cdf)


@pytest.mark.parametrize(
    ("options", "counts", "shape", "rate"),
    [
        ({"bounds": (1e-6, 100)}, [1, 0, 1], 3, 3),  # uniform in physical units, though searched in logs
        ({"bounds": (0, 100)}, [0, 0, 0], 1, 3),  # piled up against the bound
        ({"bounds": (0, None), "prior": Gamma(2.0, 4.0)}, [1, 0, 1], 4, 7),
        ({"bounds": (1e-6, None), "scale": "log", "prior": Gamma(2.0, 4.0)}, [1, 0, 1], 4, 7),
    ],
)
def test_priors_are_in_physical_units_on_every_scale(options, counts, shape, rate):
    posterior = sysid.sample_posterior(Rate(**options), sysid.Data({"t": [1, 2, 3], "y": counts}), seed=0)
    assert_follows(posterior, 0, stats.gamma(shape, scale=1 / rate).cdf)


def test_a_prior_that_rules_out_the_fit_is_obeyed():
    model = Rate(bounds=(0, 100), prior=Uniform(3.0, 4.0))
    posterior = sysid.sample_posterior(model, sysid.Data({"t": [1, 2], "y": [1, 0]}), seed=0)
    law = stats.gamma(2, scale=1 / 2)
    assert_follows(posterior, 0, lambda x: (law.cdf(x) - law.cdf(3)) / (law.cdf(4) - law.cdf(3)))


def test_particle_metropolis_hastings_matches_the_posterior_on_a_grid():
    model = Level()
    model.walk.prior = LogNormal(8.0, 1.0)
    posterior = sysid.sample_posterior(model, series(WALK), draws=2000, particles=100, seed=0)
    axes = np.geomspace(100, 1e6, 400), np.geomspace(10, 1e5, 400)
    noise, walk = np.meshgrid(*axes, indexing="ij")
    mass = (
        np.exp(level_likelihood(WALK, noise, walk)) * stats.lognorm.pdf(walk, 1, 0, np.exp(8)) * noise * walk
    )
    for k, axis in enumerate(axes):
        marginal = mass.sum(1 - k) / mass.sum()
        assert_follows(posterior, k, lambda x, a=axis, m=marginal: np.interp(x, a, m.cumsum() - m / 2))


@pytest.mark.filterwarnings("ignore:the chains do not agree")
def test_a_noisy_filter_gets_more_particles():
    options = {"draws": 10, "warmup": 0, "thin": 1, "refit": False}
    assert sysid.sample_posterior(Level(), series(WALK), particles=3, seed=0, **options).particles > 10


@pytest.mark.filterwarnings("ignore:the chains do not agree")
@pytest.mark.parametrize("kind", ["ode", "compiled", "torch"])
def test_the_seed_fixes_the_draws_with_or_without_an_executor(kind):
    model, data = (Line(), ramp()) if kind == "ode" else (Level(), series(WALK[:5]))
    options = {"draws": 20, "warmup": 20, "thin": 1, "chains": 3, "particles": 50, "refit": kind == "ode"}
    options["engine"] = "auto" if kind == "ode" else kind
    state, before = torch.get_rng_state(), [p.clone() for p in model.parameters()]
    alone = sysid.sample_posterior(model, data, seed=1, **options)
    with ThreadPoolExecutor(2) as threads:
        spread = sysid.sample_posterior(model, data, seed=1, executor=threads, **options)
    torch.testing.assert_close(spread.values, alone.values, rtol=1e-9, atol=0)
    assert not torch.allclose(sysid.sample_posterior(model, data, seed=2, **options).values, alone.values)
    assert torch.equal(state, torch.get_rng_state())
    assert all(map(torch.equal, before, model.parameters()))


def test_chains_run_in_other_processes():
    options = {"draws": 300, "warmup": 100, "seed": 0}
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as processes:
        spread = sysid.sample_posterior(Line(), ramp(), executor=processes, **options)
    alone = sysid.sample_posterior(Line(), ramp(), **options)
    torch.testing.assert_close(spread.values, alone.values, rtol=1e-9, atol=0)


@pytest.mark.filterwarnings("ignore:the chains do not agree")
def test_an_interrupt_gives_the_draws_so_far(monkeypatch):
    options = {"draws": 500, "warmup": 100, "thin": 2, "refit": False, "seed": 0}
    whole = sysid.sample_posterior(Line(), ramp(), **options)

    def show(self, done, note=""):
        if done > 450:
            raise KeyboardInterrupt

    monkeypatch.setattr(Bar, "show", show)
    part = sysid.sample_posterior(Line(), ramp(), **options)
    assert torch.equal(part.values, whole.values[:, :200])


def test_an_improper_posterior_is_reported_by_name():
    model = Line()
    model.unused = sysid.Parameter(0.0)
    with pytest.warns(RuntimeWarning, match="do not agree on unused"):
        assert not sysid.sample_posterior(model, ramp(), draws=200, warmup=200, thin=1, seed=0).converged


def test_one_chain_is_summarised_and_plotted_with_names_as_plain_text(capsys):
    model = Line()
    model.register_parameter("<b>$\\no$", sysid.Parameter(bounds=(0, 1)))
    posterior = sysid.sample_posterior(model, ramp(), chains=1, seed=0)
    assert capsys.readouterr() == ("", "")
    assert posterior.r_hat["p"].shape == posterior.ess["p"].shape == (2,)
    assert "p[1]" in str(posterior) and "<b>" not in posterior._repr_html_()
    posterior.plot().savefig(io.BytesIO())
    assert len(posterior.plot().axes) == 6 and len(posterior.plot("p").axes) == 3
    with pytest.raises(ValueError, match="no free parameter 'q'"):
        posterior.plot(["q"])


@pytest.mark.parametrize("options", [{"draws": 0}, {"chains": 1.5}, {"warmup": -1}, {"thin": 0}])
def test_bad_counts_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        sysid.sample_posterior(Line(), ramp(), **options)


def test_bad_priors_are_explained():
    with pytest.raises(ValueError, match="prior of 'p' has shape"):
        sysid.sample_posterior(Line(prior=Normal(torch.zeros(3), 1.0)), ramp())
    with pytest.raises(ValueError, match="prior overlaps"):
        sysid.sample_posterior(Line(prior=Uniform(30.0, 40.0)), ramp())


class TwoStages(sysid.ODE):
    """Only the product of two stages is measured, so their rates may be swapped."""

    states, outputs = ("a", "b", "y"), ("y",)

    def __init__(self):
        super().__init__()
        self.first = sysid.Parameter(bounds=(0.05, 5), prior=torch.distributions.Exponential(1.0))
        self.second = sysid.Parameter(bounds=(0.05, 5))

    def initial(self):
        return torch.tensor([1.0, 0, 0])

    def forward(self, t, x):
        return torch.stack([-self.first * x[0], self.first * x[0] - self.second * x[1], self.second * x[1]])


@pytest.mark.parametrize("seed", range(2))
def test_separate_modes_are_drawn_in_their_right_shares(seed):
    def exact(a, b):
        return 1 - (b * np.exp(-a * t) - a * np.exp(-b * t)) / (b - a)

    t = np.linspace(0, 8, 30)
    y = exact(0.4, 1.6) + np.random.default_rng(0).normal(0, 0.005, 30)
    slow, fast = np.meshgrid(np.linspace(0.3, 0.5, 200), np.linspace(1, 2.5, 200))
    likelihood = np.exp(-np.square((exact(slow[..., None], fast[..., None]) - y) / 0.005).sum(-1) / 2)
    share = (likelihood * np.exp(-fast)).sum() / (likelihood * (np.exp(-fast) + np.exp(-slow))).sum()

    posterior = sysid.sample_posterior(TwoStages(), sysid.Data({"t": t, "y": y}, sd={"y": 0.005}), seed=seed)
    swapped = (posterior.samples["first"] > 1).double().mean().item()
    assert posterior.converged
    assert swapped == pytest.approx(
        share, abs=4 * (share * (1 - share) / posterior.ess["first"].item()) ** 0.5
    )


def test_a_filter_s_posterior_has_both_signs_of_a_loading():
    class Loaded(Level):
        def __init__(self):
            super().__init__(first=0.0)
            self.noise.requires_grad_(False).fill_(1)
            self.walk.requires_grad_(False).fill_(1)
            self.loading = sysid.Parameter(bounds=(-4, 6))

        def observe(self, t, x):
            return super().observe(t, self.loading * x)

    rng = np.random.default_rng(0)
    y = 1.5 * rng.normal(size=40).cumsum() + rng.normal(size=40)
    posterior = sysid.sample_posterior(Loaded(), series(y), particles=300, seed=0)
    negative = (posterior.samples["loading"] < 0).double().mean().item()
    assert posterior.converged and negative == pytest.approx(
        0.5, abs=2 / posterior.ess["loading"].item() ** 0.5
    )
