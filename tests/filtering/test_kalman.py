"""Every filter on both engines, and the smoother, against the exact answers for linear Gaussian models."""

import numpy as np
import pytest
import torch
from torch.distributions import Normal

import torchsysid as sysid
from tests.filtering.linear_gaussian import (
    Adapted,
    Auxiliary,
    Bootstrap,
    Guided,
    Scalar,
    Simulator,
    assert_unbiased,
    kalman,
    repeated,
    scalar_data,
    scalar_truth,
    vector_table,
    vector_truth,
)

engines = pytest.mark.parametrize("engine", ["compiled", "torch"])


@engines
@pytest.mark.parametrize("threshold", [0, 0.3, 0.7, 1])
@pytest.mark.parametrize("kind", [Bootstrap, Guided, Auxiliary, Adapted, Simulator])
def test_the_likelihood_is_unbiased_with_few_particles_and_missing_data(kind, threshold, engine):
    table = vector_table(rows=10)
    count = 4000 if engine == "compiled" else 500
    result = repeated(kind(), sysid.Data(table), count, particles=61, resample_below=threshold, engine=engine)
    assert result.engine == engine
    assert_unbiased(result.log_likelihood, vector_truth(table)["terms"].sum())


@engines
@pytest.mark.parametrize("particles", [1, 3])
def test_even_a_handful_of_particles_is_unbiased(particles, engine):
    data = scalar_data(rows=3)
    result = repeated(Scalar(), data, 20_000, particles=particles, resample_below=1, engine=engine)
    assert_unbiased(result.log_likelihood, scalar_truth(data.column("y"))["terms"].sum())


@engines
@pytest.mark.parametrize("kind", [Bootstrap, Adapted])
def test_rows_match_kalman_in_the_order_of_the_table(kind, engine):
    table, shuffle = vector_table(), np.random.default_rng(0).permutation(15)
    data = sysid.Data({name: column[shuffle] for name, column in table.items()})
    result, truth = repeated(kind(), data, 30, particles=3000, engine=engine), vector_truth(table)
    for found, exact in ((result.mean, truth["filtered"]), (result.row_log_likelihoods, truth["terms"])):
        error = (found.mean(0) - torch.tensor(exact[shuffle])).abs()
        assert (error <= 6 * found.std(0) / 30**0.5 + 1e-12).all()
    assert torch.allclose(result.row_log_likelihoods.sum(1), result.log_likelihood)
    assert ((result.ess >= 1) & (result.ess <= 3000 + 1e-6)).all()
    assert result.states == ("position", "speed")


@engines
def test_the_first_sample_size_is_that_of_importance_sampling(engine):
    y, noise = 1.5, 0.49
    # The mean of the weight, and that of its square, under the prior N(0, 1).
    first = Normal(0, (1 + noise) ** 0.5).log_prob(torch.tensor(y)).exp()
    second = Normal(0, (1 + noise / 2) ** 0.5).log_prob(torch.tensor(y)).exp() / (4 * np.pi * noise) ** 0.5
    data = sysid.Data({"y": [y]}, time=None)
    result = sysid.particle_filter(Scalar(), data, particles=200_000, seed=0, engine=engine)
    assert result.ess.item() / 200_000 == pytest.approx((first**2 / second).item(), rel=0.02)
    assert result.mean.shape == (1,)


@engines
def test_a_fully_adapted_filter_has_equal_weights(engine):
    data = sysid.Data(vector_table(missing=False))
    result = sysid.particle_filter(Adapted(), data, particles=100, resample_below=1, seed=0, engine=engine)
    assert torch.allclose(result.ess[1:], torch.tensor(100.0, dtype=torch.float64))


@engines
def test_experiments_restart_and_see_their_own_parameters(engine):
    y = scalar_data(rows=18).column("y")
    labels = np.array(["b", "a", "a"] * 6)
    model = Scalar()
    model.phi = sysid.Parameter(0.0, bounds=(-1, 1), per_experiment=["a", "b"])
    model.phi.data[:] = torch.tensor([0.9, -0.5])
    result = repeated(
        model, sysid.Data({"y": y, "experiment": labels}, time=None), 200, engine=engine, particles=300
    )
    a, b = scalar_truth(y[labels == "a"], phi=0.9), scalar_truth(y[labels == "b"], phi=-0.5)
    assert_unbiased(result.log_likelihood, a["terms"].sum() + b["terms"].sum())
    assert result.mean.mean(0)[labels == "b"].numpy() == pytest.approx(b["filtered"][:, 0], abs=0.03)


@engines
@pytest.mark.parametrize("kind", [Bootstrap, Adapted, Simulator])
def test_the_smoother_matches_rauch_tung_striebel(kind, engine):
    table = vector_table(rows=40)
    smoothed = sysid.particle_filter(
        kind(), sysid.Data(table), particles=10_000, seed=0, engine=engine
    ).smooth(0.9)
    truth = vector_truth(table)
    mean, deviation = torch.tensor(truth["smoothed"]), torch.tensor(truth["deviation"])
    error = 5 * deviation / smoothed.ess[:, None].clamp(max=1000).sqrt()
    assert smoothed.ess.min() > (90 if kind is Simulator else 200)
    assert ((smoothed.mean - mean).abs() < error).all()
    assert ((smoothed.std - deviation).abs() < error).all()
    assert ((smoothed.lower - (mean - 1.645 * deviation)).abs() < 2.2 * error).all()
    assert ((smoothed.upper - (mean + 1.645 * deviation)).abs() < 2.2 * error).all()
    # The filtered means are much further off.
    assert (smoothed.mean - mean).square().mean() < 0.05 * np.mean(
        (truth["filtered"] - truth["smoothed"]) ** 2
    )


@pytest.mark.parametrize("simulated", [False, True])
def test_bands_do_not_collapse_on_a_long_series(simulated):
    class Drawn(Scalar):
        def transition(self, t, x):
            return super().transition(t, x).sample()

    data = scalar_data(rows=600)
    smoothed = sysid.particle_filter(Drawn() if simulated else Scalar(), data, seed=0).smooth()
    truth = scalar_truth(data.column("y"))
    assert smoothed.mean.shape == smoothed.upper.shape == (600,)
    assert np.mean(smoothed.std[:100].numpy() / truth["deviation"][:100, 0]) == pytest.approx(1, abs=0.06)
    assert np.std(smoothed.mean.numpy() - truth["smoothed"][:, 0]) < 0.25 * truth["deviation"].mean()


def test_bands_hold_where_the_transition_has_hardly_any_noise():
    f, spread = np.array([[1.0, 1], [0, 0.9]]), np.array([1e-6, 0.3])

    class Integrated(Scalar):
        def initial(self):
            return Normal(torch.zeros(2), 1)

        def transition(self, t, x):
            return Normal(torch.tensor(f) @ x, torch.tensor(spread))

        def observe(self, t, x):
            return Normal(x[0], 1)

    frame = sysid.simulate(Integrated(), np.arange(300), seed=0)
    truth = kalman(
        frame[["y"]].to_numpy(), f, np.diag(spread**2), np.eye(1, 2), np.eye(1), np.zeros((300, 2))
    )
    smoothed = sysid.particle_filter(Integrated(), sysid.Data(frame), particles=2000, seed=0).smooth()
    assert np.mean(smoothed.std[:100].numpy() / truth["deviation"][:100]) == pytest.approx(1, abs=0.08)
    assert np.std((smoothed.mean.numpy() - truth["smoothed"]) / truth["deviation"]) < 0.3


@pytest.mark.parametrize("engine", ["compiled", "torch"])
def test_each_candidate_and_experiment_is_smoothed_by_itself(engine):
    y, lengths, phis = scalar_data(rows=16).column("y"), (9, 1, 6), (0.2, 0.95)
    table = {"y": y, "t": np.arange(16), "experiment": np.repeat(["c", "a", "b"], lengths)}
    theta = [[phi, 0.6] for phi in phis]
    options = {"theta": theta, "particles": 5003, "seed": 0, "engine": engine}
    smoothed = sysid.particle_filter(Scalar(), sysid.Data(table), **options).smooth()
    for phi, mean, ess in zip(phis, smoothed.mean, smoothed.ess, strict=True):
        parts = [scalar_truth(part, phi=phi) for part in np.split(y, np.cumsum(lengths)[:-1])]
        truth, deviation = (
            np.concatenate([p[key] for p in parts]).ravel() for key in ("smoothed", "deviation")
        )
        assert (abs(mean.numpy() - truth) < 5 * deviation / ess.clamp(max=1000).sqrt().numpy()).all()
