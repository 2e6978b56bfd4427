"""Likelihoods whose optimum lies on an edge. For a line, linear programming gives that optimum."""

import numpy as np
import pytest
import torch
from scipy import optimize, stats
from torch import distributions as dist

import torchsysid as sysid
from tests.results.linear import Line, flat

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
T = np.linspace(0, 10, 60)
DESIGN = np.vander(T, 2, increasing=True)
EVEN = 2 + 0.5 * T + np.random.default_rng(0).uniform(-0.2, 0.2, len(T))
LATE = 2 + 0.5 * T + np.random.default_rng(0).exponential(0.2, len(T))


class Edged(Line):
    def __init__(self, law):
        super().__init__()
        self.law, self.width = law, sysid.Parameter(bounds=(0.01, 5))

    def observe(self, t, x):
        return self.law(x, self.width)


def uniform(x, width):
    return dist.Uniform(x - width, x + width)


def shifted(base, x, scale=1.0):
    return dist.TransformedDistribution(base, dist.AffineTransform(x, scale))


def fit(law, y, **options):
    return sysid.fit(Edged(law), sysid.Data({"t": T[: len(y)], "y": y}), **options)


def narrowest(y, slope=(None, None)):
    """Chebyshev's line, its largest error, and the negative log-likelihood of uniform errors."""
    design, y = DESIGN[np.isfinite(y)], y[np.isfinite(y)]
    limits = np.column_stack([np.vstack([design, -design]), -np.ones(2 * len(y))])
    best = optimize.linprog([0, 0, 1], limits, np.append(y, -y), bounds=[(None, None), slope, (0, None)]).x
    return best, len(y) * np.log(2 * best[2])


def least_exponential_loss(y):
    """For the highest line below all the points."""
    line = optimize.linprog(-DESIGN.sum(axis=0), DESIGN, y, bounds=(None, None)).x
    return len(y) * (1 + np.log(np.mean(y - DESIGN @ line)))


@pytest.mark.parametrize("options", [{"seed": 0}, {"seed": 1}, {"seed": 2}, {"method": "local"}])
def test_uniform_errors_give_chebyshevs_line(options):
    y = np.where(np.arange(len(T)) == 7, np.nan, EVEN)
    result, (best, loss) = fit(uniform, y, **options), narrowest(y)
    assert result.converged and 0 <= result.loss - loss < 0.02
    assert flat(result.params) == pytest.approx(best, abs=1e-3)


def test_the_torch_engine_follows_the_edge_too():
    y = np.where(np.arange(len(T)) < 8, EVEN, np.nan)
    result = fit(uniform, y, method="local", engine="torch")
    assert result.converged and -1e-9 <= result.loss - narrowest(y)[1] < 0.02


@pytest.mark.parametrize(
    ("law", "y", "loss"),
    [
        (lambda x, w: shifted(dist.Exponential(1 / w), x), LATE, least_exponential_loss(LATE)),
        (lambda x, w: [shifted(dist.Exponential(1.0), x, -w)], -LATE, least_exponential_loss(LATE)),
        (lambda x, w: dist.Pareto(x.exp(), 1 / w), np.exp(LATE), least_exponential_loss(LATE) + LATE.sum()),
    ],
)
def test_one_sided_errors_give_the_highest_line_below_the_points(law, y, loss):
    result = fit(law, y, seed=0)
    assert result.converged and 0 <= result.loss - loss < 0.02


def test_an_optimum_clear_of_the_edge_is_an_ordinary_one():
    y = 2 + 0.5 * T + np.random.default_rng(0).gamma(5, 0.2, len(T))
    result = fit(lambda x, w: shifted(dist.Gamma(5.0, 1 / w), x), y, seed=0)
    best = optimize.minimize(
        lambda p: -stats.gamma.logpdf(y, 5, DESIGN @ p[:2], p[2]).sum(),
        [2, 0.5, 0.2],
        method="Nelder-Mead",
        tol=1e-10,
    )
    assert flat(result.params) == pytest.approx(best.x, rel=1e-4)
    assert not result.information.remarks


def test_profiles_and_the_bootstrap_follow_the_edge():
    result, (best, loss) = fit(uniform, EVEN, seed=0), narrowest(EVEN)
    assert "edge of the distribution" in str(result)
    for end in result.profile("slope").interval:
        assert 2 * (narrowest(EVEN, (end, end))[1] - loss) == pytest.approx(stats.chi2.ppf(0.95, 6), abs=0.1)
    bootstrap = result.bootstrap(200, seed=0)
    lower, upper = bootstrap.interval("width")
    assert not bootstrap.failed and best[2] < lower < 0.2 < upper < 0.23


class Box(dist.Distribution):
    """A uniform law that does not say where its edges are."""

    def __init__(self, centre, width):
        self.centre, self.width = centre, width
        super().__init__(centre.shape, validate_args=False)

    def log_prob(self, y):
        return torch.where((y - self.centre).abs() < self.width, -(2 * self.width).log(), -torch.inf)


def test_an_edge_that_cannot_be_followed_is_not_called_convergence():
    model = Edged(Box)
    model.width.detach().fill_(5), model.slope.detach().fill_(0.5)
    result = sysid.fit(model, sysid.Data({"t": T, "y": EVEN}), method="local")
    assert result.loss > narrowest(EVEN)[1] + 1
    assert not result.converged and "along that edge" in result.message


def test_where_every_loss_is_infinite_the_fit_says_so_and_nothing_else():
    with pytest.raises(RuntimeError, match="every candidate failed"):
        fit(lambda x, w: Box(x, 1e-9 * w), EVEN, seed=0)


@pytest.mark.parametrize("offset", [0.0, torch.tensor(0.0)])
def test_fixed_edge_with_an_infinite_density_keeps_its_optimum(offset):
    y = np.random.default_rng(0).gamma(0.2, (2 + 0.5 * T) / 0.2)
    result = fit(lambda x, shape: shifted(dist.Gamma(shape, shape / x), offset), y, seed=0)

    def loss(p):
        return -stats.gamma.logpdf(y, p[2], scale=DESIGN @ p[:2] / p[2]).sum()

    best = optimize.minimize(loss, flat(result.params), method="Nelder-Mead")
    assert result.converged and result.loss == pytest.approx(best.fun, abs=1e-3)
