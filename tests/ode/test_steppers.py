"""The two steppers against closed forms and published solutions."""

import numpy as np
import pytest
import torch

import torchsysid as sysid
from tests.building import ENGINES, exact, loss_and_gradient, ode, zeros
from tests.problems import IVP, REAL, SMALL, ivp_reference
from torchsysid.ode import compiled
from torchsysid.ode.kernel.layout import LONGEST_STEP, Settings
from torchsysid.ode.launch import launch


def logistic(t):
    return 1 / (1 + 4 * np.exp(-np.sin(t) - t))


@pytest.mark.parametrize(("implicit", "algebraic"), [(False, ()), (True, ()), (True, ("y",))])
def test_order_of_convergence_is_five(implicit, algebraic):
    def rate(k, t, x):
        second = x[1] - x[0] ** 2 if algebraic else 2 * x[0] ** 2 * (1 + torch.cos(t)) * (1 - x[0])
        return torch.stack([k[0] * (1 + torch.cos(t)) * (x[0] - x[1]), second])

    ends = np.linspace(0.5, 4, 8)
    data = zeros(ends, experiment=range(8))
    objective = sysid.Problem(ode(rate, [0.2, 0.04], outputs=("x",), algebraic=algebraic), data).objective()
    engine, work, errors = objective.engine, objective.work(torch.ones(1, 1, dtype=torch.float64)), []
    for steps in (40, 80, 160):  # a tolerance that every step meets leaves only the limit on its length
        work.schedule.jobs[:, LONGEST_STEP] = 4 / steps
        program, settings = engine.programs.get("rows", implicit), Settings(0.5, 1e3, 1e4, 0)
        out, _ = launch(program, engine.constants, work.theta, work.job, work.schedule, settings, 1)
        errors.append(abs(out[:, 1].numpy() - logistic(ends)).max())
    assert 4.6 < np.log2(errors[0] / errors[2]) / 2 < 6.2


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("rtol", [1e-4, 1e-7, 1e-10])
def test_rows_between_steps_meet_the_tolerance(engine, rtol):
    model, t = ode(lambda k, t, x: (1 + torch.cos(t)) * x * (1 - x), [0.2]), np.linspace(0, 8, 37)
    frame = sysid.simulate(model, t, rtol=rtol, engine=engine)
    np.testing.assert_allclose(frame["x"], logistic(t), rtol=20 * rtol)


@pytest.mark.parametrize("name", IVP)
def test_stiff_reference_solutions(name):
    end, expected = ivp_reference(name)
    model = IVP[name]()
    frame = sysid.simulate(model, [end], rtol=1e-10, atol=1e-15, engine="compiled")
    np.testing.assert_allclose(frame[list(model.states)].iloc[0], expected, rtol=1e-6)


@pytest.mark.parametrize("name", IVP)
def test_stiff_sensitivities_match_differences(name):
    model = IVP[name]()
    times = min(ivp_reference(name)[0], 1e4) * np.array([0.001, 0.1, 1])
    data = sysid.Data(sysid.simulate(model, times).assign(**{model.states[0]: 0.0}))
    problem = sysid.Problem(model, data, rtol=1e-10, atol=1e-15, engine="compiled")
    theta = problem.free.values()
    up, down = (
        problem.losses(theta * (1 + step * torch.eye(len(theta), dtype=torch.float64)))
        for step in (1e-6, -1e-6)
    )
    scaled = (up - down).numpy() / 2e-6
    np.testing.assert_allclose(
        loss_and_gradient(problem)[1] * theta.numpy(), scaled, rtol=1e-5, atol=1e-7 * abs(scaled).max()
    )


@pytest.mark.parametrize("engine", ENGINES)
def test_stiff_lanes_switch_by_themselves(engine):
    model = ode(lambda k, t, x: -k[0] * (x - torch.cos(t)) - torch.sin(t), [2.0], bounds=(0, 1e13))
    t, k = np.array([1e-3, 1, 5, 10]), np.array([[0.5], [1e4], [1e12]])
    losses = sysid.Problem(model, zeros(t), engine=engine, rtol=1e-7).losses(k)
    np.testing.assert_allclose(losses, ((np.cos(t) + np.exp(-k * t)) ** 2).sum(1), rtol=1e-5)


@pytest.mark.parametrize("engine", ENGINES)
def test_dae_starts_from_a_poor_guess(engine):
    def rate(k, t, x):
        return torch.stack([-k[0] * torch.exp(x[1]), torch.exp(x[1]) - k[1] * x[0]])

    model, t = (
        ode(rate, [1.0, -8.0], k=[0.7, 2.0], algebraic=("y",)),
        torch.tensor([0, 0.5, 1], dtype=torch.float64),
    )
    found = loss_and_gradient(sysid.Problem(model, zeros(t, "x", "y"), engine=engine))
    expected = exact(
        lambda k: (torch.exp(-2 * k.prod() * t) + (k[1].log() - k.prod() * t) ** 2).sum(), [0.7, 2.0]
    )
    np.testing.assert_allclose(np.hstack(found), np.hstack(expected), rtol=1e-6)


def test_elimination_swaps_rows():
    def rate(k, t, x):
        return torch.stack([-x[1], x[2] - 3 * x[0], x[1] - x[0]])

    frame = sysid.simulate(ode(rate, [1.0, 0.0, 0.0], algebraic=("y", "z")), [1.0], engine="compiled")
    np.testing.assert_allclose(frame[["x", "y", "z"]].iloc[0], np.exp(-1) * np.array([1, 1, 3]), rtol=1e-7)


@pytest.mark.parametrize("engine", ENGINES)
def test_higher_index_is_named(engine):
    model = ode(lambda k, t, x: torch.stack([x[1], x[0] - torch.sin(k[0] * t)]), [0.0, 1.0], algebraic=("y",))
    with pytest.raises(ValueError, match=r"\['y'\].*index above 1"):
        sysid.Problem(model, zeros([1.0], "x", "y"), engine=engine)


@pytest.mark.parametrize("name", ["lotka_volterra", "methanol", "theoph_pooled", "lynx_hare_lognormal"])
def test_engines_agree(name):
    reference, results = (SMALL | REAL)[name], []
    for engine in ENGINES:
        problem = sysid.Problem(reference.solved(), reference.data(), engine=engine, rtol=1e-9)
        theta = problem.free.values() * torch.tensor([[1.0], [1.1], [0.8]], dtype=torch.float64)
        losses = problem.losses(theta)
        results.append((losses, problem.objective().differentiable(theta[1])[1]()))
        assert losses[0].item() == pytest.approx(reference.loss, rel=1e-5)
    torch.testing.assert_close(*results, rtol=1e-5, atol=1e-9)


def test_state_at_rest_keeps_its_sensitivities_accurate():
    model = ode(lambda k, t, x: torch.stack([x[1], k[0] - 100 * x[0]]), [0.0, 0.0], k=[0.0], outputs=("x",))
    gradient = loss_and_gradient(sysid.Problem(model, sysid.Data({"t": [5.0], "x": [1.0]})))[1]
    assert gradient[0] == pytest.approx(-2 * (1 - np.cos(50)) / 100, rel=1e-4)


@pytest.mark.parametrize("engine", ENGINES)
def test_each_state_is_accurate_in_its_own_units(engine):
    model = ode(lambda k, t, x: torch.stack([0 * x[0], x[2], -25 * x[1]]), [1e12, 1e-12, 0.0])
    frame = sysid.simulate(model, [4.0], engine=engine)
    assert frame["y"][0] == pytest.approx(1e-12 * np.cos(20), rel=1e-6, abs=0)


@pytest.mark.parametrize(("n", "fastest"), [(7, 1.0), (7, 1e6), (30, 1e6)])
def test_many_parameters_against_the_matrix_exponential(n, fastest):
    """Seven states are solved on their nonzeros, and thirty dense ones by the general elimination."""
    coupling = torch.rand(n, n, dtype=torch.float64, generator=torch.Generator().manual_seed(0)) / n
    coupling *= (coupling > 0.6 / n) | (n > 7)
    speeds = torch.logspace(0, np.log10(fastest), n, dtype=torch.float64)

    def matrix(k):
        return coupling * k[n:] - torch.diag(k[:n] * speeds)

    names, k = [f"x{i}" for i in range(n)], np.linspace(0.5, 2, 2 * n)
    model = ode(lambda k, t, x: matrix(k) @ x, lambda k: torch.ones(n), k=k, states=names)
    problem = sysid.Problem(model, zeros([0.5, 1.0], *names), engine="compiled")

    def states(k):
        return torch.cat([torch.linalg.matrix_exp(matrix(k) * t).sum(1) for t in (0.5, 1.0)])

    expected = exact(lambda k: states(k).square().sum(), k)
    np.testing.assert_allclose(
        np.hstack(loss_and_gradient(problem)), np.hstack(expected), rtol=1e-5, atol=1e-8
    )
    jacobian = torch.autograd.functional.jacobian(states, torch.tensor(k))
    for count in (1, 8):  # with lanes to spare, and without
        curvature = problem.objective().expansion(torch.tensor(k).repeat(count, 1)).curvature[0, 0]
        torch.testing.assert_close(curvature, 2 * jacobian.T @ jacobian, rtol=1e-5, atol=1e-8)


@pytest.mark.parametrize("engine", ENGINES)
def test_state_that_grows_back_from_next_to_nothing_is_accurate(engine):
    model = ode(lambda k, t, x: k * x * torch.tanh(t - 40), [1.0])
    found = loss_and_gradient(sysid.Problem(model, zeros([79.0]), engine=engine))
    truth = exact(lambda k: (np.cosh(39) / np.cosh(40)) ** (2 * k[0]), [1.0])
    np.testing.assert_allclose(np.hstack(found), np.hstack(truth), rtol=1e-4)


@pytest.mark.parametrize("fast", [1.0, 1e6])
@pytest.mark.parametrize("rows", [2, 50])
@pytest.mark.parametrize("depth", [15, 25, 60, 200])
def test_population_returns_after_a_deep_trough(depth, rows, fast):
    """It falls by ``depth`` e-folds and returns. A second state follows it, stiffly or not."""
    model = ode(lambda k, t, x: [depth * (2 * t - 2) * x[0], fast * (x[0] - x[1])], [1.0, 0.0])
    assert sysid.simulate(model, np.linspace(0, 2, rows))["x"].iloc[-1] == pytest.approx(1, rel=1e-5)


def test_growing_oscillation_returns_after_a_deep_trough():
    model = ode(lambda k, t, x: 50 * (2 * t - 2) * x + 40 * torch.stack([x[1], -x[0]]), [1.0, 0.0])
    assert sysid.simulate(model, [2.0])["x"][0] == pytest.approx(np.cos(80), rel=1e-4)


def test_loop_that_settles_is_solved_once(monkeypatch):
    calls = []
    monkeypatch.setattr(compiled, "launch", lambda *args: calls.append(args[5].atol) or launch(*args))
    model = ode(lambda k, t, x: [x[1], 3 * k[0] * (1 - x[0]) - 2 * x[1] + x[2] - 0.3, 1 - x[0]], [0.0] * 3)
    losses = sysid.Problem(model, zeros([300.0], "x", "y", "z")).losses(torch.linspace(0.5, 2, 64)[:, None])
    assert losses.numpy() == pytest.approx(1.09)
    assert set(calls) == {-1e-6}


def test_gradient_may_take_more_steps_than_its_loss():
    model = ode(
        lambda k, t, x: [k[0] * x[1], -k[0] * (x[0].relu() - (-x[0]).relu())], [0.0, 1.0], outputs=("x",)
    )
    found = loss_and_gradient(sysid.Problem(model, zeros([100.0]), max_steps=2500))
    np.testing.assert_allclose(np.hstack(found), [np.sin(100) ** 2, 100 * np.sin(200)], rtol=1e-4)


def test_state_that_an_input_drives_back_up_is_not_solved_strictly(monkeypatch):
    calls, t = [], np.arange(201.0)
    monkeypatch.setattr(compiled, "launch", lambda *args: calls.append(args[5].atol) or launch(*args))
    model = ode(lambda k, t, x: [torch.exp(-((t % 50 - 25) ** 2)) - k[0] * x[0], x[0] - 2 * x[1]], [0.0, 0.0])
    sysid.Problem(model, zeros(t, "x", "y")).losses(torch.linspace(0.5, 3, 16)[:, None])
    assert set(calls) == {-1e-6, -1e-6 * 100}
