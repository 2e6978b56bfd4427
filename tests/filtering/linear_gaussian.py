"""Linear Gaussian models, with Kalman's filter and the Rauch-Tung-Striebel smoother as their truth."""

import numpy as np
import torch
from torch.distributions import MultivariateNormal, Normal

import torchsysid as sysid

H = np.array([[1.0, 0.0], [0.5, 1.0]])
Q = np.array([[0.3, 0.1], [0.1, 0.2]])
R = np.array([[0.8, 0.3], [0.3, 0.6]])
B = np.array([0.5, -0.2])


class Scalar(sysid.StateSpace):
    outputs = ("y",)

    def __init__(self, phi=0.8, sigma=0.6):
        super().__init__()
        self.phi = sysid.Parameter(phi, bounds=(-1, 1))
        self.sigma = sysid.Parameter(sigma, bounds=(0, 5))

    def initial(self):
        return Normal(0, 1)

    def transition(self, t, x):
        return Normal(self.phi * x, self.sigma)

    def observe(self, t, x):
        return Normal(x, 0.7)


def scalar_truth(y, phi=0.8, sigma=0.6):
    one = np.eye(1)
    return kalman(y[:, None], phi * one, sigma**2 * one, one, 0.49 * one, np.zeros((len(y), 1)))


def scalar_data(rows=25):
    rng, x = np.random.default_rng(0), [0.3]
    for _ in range(rows - 1):
        x.append(0.8 * x[-1] + 0.6 * rng.normal())
    return sysid.Data({"y": x + 0.7 * rng.normal(size=rows)}, time=None)


class Bootstrap(sysid.StateSpace):
    """Two states, two correlated outputs and an input."""

    states = ("position", "speed")
    outputs = ("a", "b")
    inputs = ("push",)

    def __init__(self):
        super().__init__()
        self.damping = sysid.Parameter(0.7, bounds=(0, 1))
        for name, value in {"H": H, "Q": Q, "R": R, "B": B}.items():
            self.register_buffer(name, torch.tensor(value))

    def drift(self, x, u):
        return torch.stack([0.9 * x[0] + 0.3 * x[1], self.damping * x[1]]) + self.B * u

    def initial(self, u):
        return MultivariateNormal(torch.zeros(2), torch.eye(2))

    def transition(self, t, x, u):
        return MultivariateNormal(self.drift(x, u), self.Q)

    def observe(self, t, x, u):
        return MultivariateNormal(self.H @ x, self.R)


class Guided(Bootstrap):
    def proposal(self, t, x, y, u):
        gain = torch.linalg.solve(self.H @ self.Q @ self.H.T + self.R, self.H @ self.Q).T
        mean, spread = self.drift(x, u), self.Q - gain @ self.H @ self.Q
        return MultivariateNormal(mean + gain @ (y - self.H @ mean), scale_tril=torch.linalg.cholesky(spread))


class Auxiliary(Bootstrap):
    def lookahead(self, t, x, y, u):
        return MultivariateNormal(self.H @ self.drift(x, u), self.H @ self.Q @ self.H.T + self.R).log_prob(y)


class Adapted(Guided, Auxiliary):
    pass


class Simulator(Bootstrap):
    """The same process, whose noise is drawn in four substeps and added in place."""

    def transition(self, t, x, u):
        x = self.drift(x, u)
        for _ in range(4):
            x += MultivariateNormal(torch.zeros(2), self.Q / 4).sample()
        return x


F = np.array([[0.9, 0.3], [0.0, 0.7]])


def vector_table(rows=15, missing=True, seed=1):
    rng = np.random.default_rng(seed)
    push, x, y = rng.normal(size=rows), rng.normal(size=2), np.empty((rows, 2))
    for t in range(rows):
        x = rng.multivariate_normal(F @ x + B * push[t], Q) if t else x
        y[t] = rng.multivariate_normal(H @ x, R)
    if missing:
        y[0, 1] = y[3] = y[4] = y[7, 0] = y[-1, 1] = np.nan
    return {"t": np.arange(rows), "a": y[:, 0], "b": y[:, 1], "push": push}


def vector_truth(table):
    return kalman(np.stack([table["a"], table["b"]], axis=1), F, Q, H, R, np.outer(table["push"], B))


def kalman(y, f, q, h, r, shifts):
    """Each row's log-likelihood, the filtered means, and the smoothed means and deviations, from N(0, I)."""
    mean, cov, terms, predicted, filtered = np.zeros(len(f)), np.eye(len(f)), [], [], []
    for t, row in enumerate(y):
        if t:
            mean, cov = f @ mean + shifts[t], f @ cov @ f.T + q
        predicted.append((mean, cov))
        seen = ~np.isnan(row)
        error, s = row[seen] - h[seen] @ mean, h[seen] @ cov @ h[seen].T + r[np.ix_(seen, seen)]
        terms.append(-0.5 * (error @ np.linalg.solve(s, error) + np.linalg.slogdet(2 * np.pi * s)[1]))
        gain = cov @ h[seen].T @ np.linalg.inv(s)
        mean, cov = mean + gain @ error, cov - gain @ h[seen] @ cov
        filtered.append((mean, cov))
    smoothed = [filtered[-1]]
    for (mean, cov), (ahead, spread) in zip(filtered[-2::-1], predicted[:0:-1], strict=True):
        gain, (later, later_cov) = cov @ f.T @ np.linalg.inv(spread), smoothed[0]
        smoothed.insert(0, (mean + gain @ (later - ahead), cov + gain @ (later_cov - spread) @ gain.T))
    return {
        "terms": np.array(terms),
        "filtered": np.array([mean for mean, _ in filtered]),
        "smoothed": np.array([mean for mean, _ in smoothed]),
        "deviation": np.sqrt([np.diag(cov) for _, cov in smoothed]),
    }


def repeated(model, data, count, seed=0, **options):
    """``count`` independent filters at the model's own parameters."""
    theta = torch.cat([p.detach().reshape(-1) for p in model.parameters()]).expand(count, -1)
    return sysid.particle_filter(model, data, theta=theta, seed=seed, **options)


def assert_unbiased(log_likelihoods, truth):
    ratios = (log_likelihoods - truth).exp()
    error = ratios.std() / len(ratios) ** 0.5
    assert error < 0.15
    assert abs(ratios.mean() - 1) < 4.5 * error
