"""The reference ODE and DAE problems, written as a user would, with their known optima.

The small ones are from Floudas et al., Handbook of Test Problems in Local and Global Optimization, and
from COPS. No model starts at its optimum: every parameter has its default value.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
import torch
from torch.distributions import LogNormal, Normal

import torchsysid as sysid
from tests.reference_data import data_path


@dataclass(frozen=True)
class Reference:
    """``model()`` and ``data()`` make fresh objects. ``optimum`` maps attributes to values, where known."""

    model: Callable[[], sysid.ODE]
    data: Callable[[], sysid.Data]
    loss: float
    optimum: dict | None = None

    def solved(self):
        """A model that holds the optimum."""
        model = self.model()
        with torch.no_grad():
            for name, value in self.optimum.items():
                getattr(model, name).copy_(vector(value))
        return model


def vector(values):
    return torch.tensor(values, dtype=torch.float64)


def read(name, **options):
    return sysid.read_csv(data_path(f"{name}.csv"), **options)


class Small(sysid.ODE):
    """A vector ``p`` of ``count`` rates between 0 and ``upper``, and a known ``start``."""

    t0 = 0

    def __init__(self):
        super().__init__()
        self.p = sysid.Parameter(bounds=(0, [self.upper] * self.count))

    def initial(self):
        return vector(self.start)


class IrreversibleChain(Small):
    states, start, count, upper = ("x1", "x2"), (1, 0), 2, 10

    def forward(self, t, x):
        p1, p2 = self.p
        return torch.stack([-p1 * x[0], p1 * x[0] - p2 * x[1]])


class ReversibleChain(Small):
    states, start, count, upper = ("x1", "x2", "x3"), (1, 0, 0), 4, 50

    def forward(self, t, x):
        (p1, p2, p3, p4), (x1, x2, x3) = self.p, x
        return torch.stack([-p1 * x1 + p2 * x2, p1 * x1 - (p2 + p3) * x2 + p4 * x3, p3 * x2 - p4 * x3])


class GasOil(Small):
    states, start, count, upper = ("x1", "x2"), (1, 0), 3, 20

    def forward(self, t, x):
        (p1, p2, p3), (x1, x2) = self.p, x
        return torch.stack([-(p1 + p3) * x1**2, p1 * x1**2 - p2 * x2])


class Bellman(Small):
    states, start, count, upper = ("x1",), (0,), 2, 0.1

    def forward(self, t, x):
        p1, p2 = self.p
        return p1 * (126.2 - x) * (91.9 - x) ** 2 - p2 * x**2


class Methanol(Small):
    states, start, count, upper = ("x1", "x2", "x3"), (1, 0, 0), 5, 100

    def forward(self, t, x):
        (p1, p2, p3, p4, p5), (x1, x2, _) = self.p, x
        d = (p2 + p5) * x1 + x2
        dx1 = -(2 * p1 - p1 * x2 / d + p3 + p4) * x1
        dx2 = p1 * x1 * (p2 * x1 - x2) / d + p3 * x1
        dx3 = p1 * x1 * (x2 + p5 * x1) / d + p4 * x1
        return torch.stack([dx1, dx2, dx3])


class LotkaVolterra(Small):
    states, start, count, upper = ("x1", "x2"), (1.2, 1.1), 2, 10

    def forward(self, t, x):
        (p1, p2), (x1, x2) = self.p, x
        return torch.stack([p1 * x1 * (1 - x2), p2 * x2 * (x1 - 1)])


class Pinene(Small):
    states, start, count, upper = ("x1", "x2", "x3", "x4", "x5"), (100, 0, 0, 0, 0), 5, 1e-3

    def forward(self, t, x):
        (p1, p2, p3, p4, p5), (x1, _, x3, _, x5) = self.p, x
        dx3 = p2 * x1 - (p3 + p4) * x3 + p5 * x5
        return torch.stack([-(p1 + p2) * x1, p1 * x1, dx3, p3 * x3, p4 * x3 - p5 * x5])


class LynxHare(sysid.ODE):
    states = ("hare", "lynx")
    t0 = 1900

    def __init__(self):
        super().__init__()
        self.growth = sysid.Parameter(bounds=(0.05, 5))
        self.predation = sysid.Parameter(bounds=(1e-3, 1))
        self.death = sysid.Parameter(bounds=(0.05, 5))
        self.uptake = sysid.Parameter(bounds=(1e-3, 1))
        self.x0 = sysid.Parameter([30, 4], bounds=(1, 100))

    def initial(self):
        return self.x0

    def forward(self, t, x):
        hare, lynx = x
        dhare = hare * (self.growth - self.predation * lynx)
        return torch.stack([dhare, lynx * (self.uptake * hare - self.death)])


class LogNormalLynxHare(LynxHare):
    def __init__(self):
        super().__init__()
        self.sigma = sysid.Parameter(bounds=(0.01, [10, 10]))

    def observe(self, t, x):
        return LogNormal(x.log(), self.sigma)


class Saturation(sysid.ODE):
    """NIST's Misra1a and BoxBOD."""

    states = ("y",)
    t0 = 0

    def __init__(self, b1, b2):
        super().__init__()
        self.b1 = sysid.Parameter(bounds=b1)
        self.b2 = sysid.Parameter(bounds=b2)

    def initial(self):
        return torch.zeros(1)

    def forward(self, t, x):
        return self.b2 * (self.b1 - x)


class Rat42(sysid.ODE):
    states = ("y",)
    t0 = 0

    def __init__(self):
        super().__init__()
        self.b1 = sysid.Parameter(bounds=(1, 1e3))
        self.b2 = sysid.Parameter(bounds=(-10, 10))
        self.b3 = sysid.Parameter(bounds=(1e-3, 1))

    def initial(self):
        return torch.stack([self.b1 / (1 + self.b2.exp())])

    def forward(self, t, x):
        return self.b3 * x * (1 - x / self.b1)


def nist_certified(name):
    """NIST's table for one problem, by parameter: start1, start2, value, sd and rss."""
    table = pd.read_csv(data_path("nist_certified.csv"), index_col="parameter")
    return table[table["dataset"] == name]


class Theophylline(sysid.ODE):
    states = ("gut", "conc")
    outputs = ("conc",)
    inputs = ("dose",)

    def __init__(self, subjects=None):
        super().__init__()
        self.ke = sysid.Parameter(bounds=(0.005, 0.25), per_experiment=subjects)
        self.ka = sysid.Parameter(bounds=(0.3, 50), per_experiment=subjects)
        self.clearance = sysid.Parameter(bounds=(1e-3, 1), per_experiment=subjects)

    def initial(self, u):
        return torch.stack([u[0], torch.zeros_like(u[0])])

    def forward(self, t, x, u):
        gut, conc = x
        return torch.stack([-self.ka * gut, self.ka * gut * self.ke / self.clearance - self.ke * conc])


class TCLab(sysid.ODE):
    states = ("heater", "T1")
    outputs = ("T1",)
    inputs = ("Q1",)

    def __init__(self, ambient):
        super().__init__()
        self.ambient = ambient
        self.Ua = sysid.Parameter(bounds=(1e-3, 1))
        self.Ub = sysid.Parameter(bounds=(1e-4, 1))
        self.CH = sysid.Parameter(bounds=(0.1, 100))
        self.CS = sysid.Parameter(bounds=(0.01, 10))

    def initial(self, u):
        return vector([self.ambient, self.ambient])

    def forward(self, t, x, u):
        heater, sensor = x
        flow = self.Ub * (heater - sensor)
        power = self.Ua * (self.ambient - heater) - flow + 0.032 * u[0]
        return torch.stack([power / self.CH, flow / self.CS])


class Tanks(sysid.ODE):
    states = ("upper", "lower")
    outputs = ("y",)
    inputs = ("u",)

    def __init__(self):
        super().__init__()
        self.k = sysid.Parameter(bounds=(1e-3, [1, 1, 1, 1]))
        self.k5 = sysid.Parameter(bounds=(0, 5))
        self.c = sysid.Parameter(bounds=(-5, 5))
        self.x0 = sysid.Parameter(bounds=(0, [10, 15]))

    def initial(self, u):
        return self.x0

    def forward(self, t, x, u):
        (k1, k2, k3, k4), (x1, x2) = self.k, x
        q = k4 * u[0] - k1 * x1.sqrt()
        spill = torch.where(x1 >= 10, q.clamp(min=0), 0.0)
        r = k2 * x1.sqrt() - k3 * x2.sqrt() + self.k5 * spill
        return torch.stack([q - spill, torch.where(x2 + self.c >= 10, r.clamp(max=0), r)])

    def observe(self, t, x, u):
        return (x[1:] + self.c).clamp(max=10)


class Silverbox(sysid.ODE):
    states = ("position", "velocity")
    outputs = ("y",)
    inputs = ("u",)
    interpolate = "cubic"

    def __init__(self):
        super().__init__()
        self.a = sysid.Parameter(bounds=(1e4, 1e6))
        self.b = sysid.Parameter(bounds=(1e4, 1e6))
        self.c = sysid.Parameter(bounds=(1, 1e3))
        self.k3 = sysid.Parameter(bounds=(1e4, 1e7))
        self.u0 = sysid.Parameter(bounds=(-0.05, 0.05))
        self.y0 = sysid.Parameter(bounds=(-0.05, 0.05))

    def initial(self, u):
        return torch.zeros(2)

    def forward(self, t, x, u):
        position, velocity = x
        spring = self.a * position + self.k3 * position**3
        return torch.stack([velocity, self.b * (u[0] - self.u0) - self.c * velocity - spring])

    def observe(self, t, x, u):
        return x[:1] + self.y0


def silverbox_data(name="silverbox_train_small"):
    """The first 200 measurements are blank, since the true start is not at rest."""
    table = read(name).to_frame()
    table.loc[:199, "y"] = np.nan
    return sysid.Data(table)


class Boehm(sysid.ODE):
    """STAT5 dimerisation (Boehm et al. 2014), from the PEtab benchmark collection."""

    states = ("A", "B", "AB", "AA", "BB", "nAB", "nAA", "nBB")
    outputs = ("pSTAT5A_rel", "pSTAT5B_rel", "rSTAT5A_rel")

    def __init__(self):
        super().__init__()
        self.k_deg = sysid.Parameter(bounds=(1e-5, 1e5))
        self.k_exp_hetero = sysid.Parameter(bounds=(1e-5, 1e5))
        self.k_exp_homo = sysid.Parameter(bounds=(1e-5, 1e5))
        self.k_imp_hetero = sysid.Parameter(bounds=(1e-5, 1e5))
        self.k_imp_homo = sysid.Parameter(bounds=(1e-5, 1e5))
        self.k_phos = sysid.Parameter(bounds=(1e-5, 1e5))
        self.sigma = sysid.Parameter(bounds=(1e-5, [1e5, 1e5, 1e5]))

    def initial(self):
        return vector([207.6 * 0.693, 207.6 * 0.307, 0, 0, 0, 0, 0, 0])

    def forward(self, t, x):
        a, b, ab, aa, bb, nab, naa, nbb = x
        e, v = 1.25e-7 * self.k_phos * torch.exp(-self.k_deg * t), 0.45 / 1.4
        out_ab, out_aa, out_bb = self.k_exp_hetero * nab, self.k_exp_homo * naa, self.k_exp_homo * nbb
        in_ab, in_aa, in_bb = self.k_imp_hetero * ab, self.k_imp_homo * aa, self.k_imp_homo * bb
        return torch.stack(
            [
                -2 * e * a**2 - e * a * b + v * (2 * out_aa + out_ab),
                -2 * e * b**2 - e * a * b + v * (2 * out_bb + out_ab),
                e * a * b - in_ab,
                e * a**2 - in_aa,
                e * b**2 - in_bb,
                in_ab / v - out_ab,
                in_aa / v - out_aa,
                in_bb / v - out_bb,
            ]
        )

    def observe(self, t, x):
        (a, b, ab, aa, bb), s = x[:5], 0.107
        active_a, active_b = ab + 2 * s * aa, ab + 2 * (1 - s) * bb
        all_a, all_b = active_a + s * a, active_b + (1 - s) * b
        shares = torch.stack([active_a / all_a, active_b / all_b, all_a / (all_a + all_b)])
        return Normal(100 * shares, self.sigma)


class DowReactor(sysid.ODE):
    """An index-1 DAE. y7 gets as small as K2, so its logarithm is the state."""

    states = ("HA", "BM", "HABM", "AB", "y5", "y6", "log_y7", "y8", "y9", "y10")
    algebraic = ("log_y7", "y8", "y9", "y10")
    outputs = ("HA", "BM", "HABM", "AB")
    t0 = 0
    km, K2 = 1754.0, 4.876e-14

    def __init__(self):
        super().__init__()
        self.k1 = sysid.Parameter(bounds=(0.01, 100))
        self.k2 = sysid.Parameter(bounds=(0.01, 100))
        self.K1_ratio = sysid.Parameter(bounds=(1e-5, 1))
        self.K3_ratio = sysid.Parameter(bounds=(1e-5, 1))

    def initial(self):
        y7 = ((self.K2**2 + 4 * self.K2 * 1.6497) ** 0.5 - self.K2) / 2
        return vector([1.6497, 8.2262, 0, 0, 0, 0.0131, np.log(y7), y7, 0, 0])

    def forward(self, t, x):
        y1, y2, y3, y4, y5, y6, log_y7, y8, y9, y10 = x
        y7, K1, K2, K3 = log_y7.exp(), self.K1_ratio * self.K2, self.K2, self.K3_ratio * self.K2
        a = self.k2 * y2 * y8
        b = self.k1 * y2 * y6 - self.km * y10
        c = self.k1 * y4 * y6 - self.km * y9 / 2
        charge = y6 + y8 + y9 + y10 - y7 - 0.0131
        equilibria = [K2 * y1 / (K2 + y7) - y8, K3 * y3 / (K3 + y7) - y9, K1 * y5 / (K1 + y7) - y10]
        return torch.stack([-a, -a - b, a + c, -c, b, -b - c, charge, *equilibria])


def dow_data():
    variances = {"HA": 4.09e-4, "BM": 1.04e-3, "HABM": 4.69e-4, "AB": 3.28e-4}
    return read("dow_reactor_67C", sd={name: variance**0.5 for name, variance in variances.items()})


class InitialValueProblem(sysid.ODE):
    """From the Bari test set. Some of its constants are the parameter ``k``, for sensitivities."""

    t0 = 0

    def __init__(self):
        super().__init__()
        k = vector(self.constants)
        self.k = sysid.Parameter(k, bounds=(k / 10, k * 10))

    def initial(self):
        return vector(self.start)


class Robertson(InitialValueProblem):
    states, algebraic = ("y1", "y2", "y3"), ("y3",)
    start, constants = (1, 0, 0), (0.04, 1e4, 3e7)

    def forward(self, t, x):
        (k1, k2, k3), (y1, y2, y3) = self.k, x
        net = k1 * y1 - k2 * y2 * y3
        return torch.stack([-net, net - k3 * y2**2, y1 + y2 + y3 - 1])


class Hires(InitialValueProblem):
    states = ("y1", "y2", "y3", "y4", "y5", "y6", "y7", "y8")
    start, constants = (1, 0, 0, 0, 0, 0, 0, 0.0057), (1.71, 8.32, 280)

    def forward(self, t, x):
        (k1, k2, k3), (y1, y2, y3, y4, y5, y6, y7, y8) = self.k, x
        binding = k3 * y6 * y8
        return torch.stack(
            [
                -k1 * y1 + 0.43 * y2 + k2 * y3 + 0.0007,
                k1 * y1 - 8.75 * y2,
                -10.03 * y3 + 0.43 * y4 + 0.035 * y5,
                k2 * y2 + k1 * y3 - 1.12 * y4,
                -1.745 * y5 + 0.43 * (y6 + y7),
                -binding + 0.69 * y4 + k1 * y5 - 0.43 * y6 + 0.69 * y7,
                binding - 1.81 * y7,
                1.81 * y7 - binding,
            ]
        )


class Akzo(InitialValueProblem):
    states, algebraic = ("y1", "y2", "y3", "y4", "y5", "y6"), ("y6",)
    start, constants = (0.444, 0.00123, 0, 0.007, 0, 115.83 * 0.444 * 0.007), (18.7, 0.58, 0.09, 0.42)

    def forward(self, t, x):
        (k1, k2, k3, k4), (y1, y2, y3, y4, y5, y6) = self.k, x
        r1, r2, r3 = k1 * y1**4 * y2.sqrt(), k2 * y3 * y4, k2 / 34.4 * y1 * y5
        r4, r5 = k3 * y1 * y4**2, k4 * y6**2 * y2.sqrt()
        return torch.stack(
            [
                -2 * r1 + r2 - r3 - r4,
                -r1 / 2 - r4 - r5 / 2 + 3.3 * (0.9 / 737 - y2),
                r1 - r2 + r3,
                -r2 + r3 - 2 * r4,
                r2 - r3 + r5,
                115.83 * y1 * y4 - y6,
            ]
        )


def ivp_reference(name):
    """The end time of one of ``IVP``, and the reference state there."""
    table = pd.read_csv(data_path("ivp_reference.csv"))
    rows = table[table["problem"] == name].sort_values("component")
    return float(rows["t_end"].iloc[0]), rows["value"].to_numpy(copy=True)


class Lorenz(sysid.ODE):
    states = ("x", "y", "z")

    def __init__(self):
        super().__init__()
        self.sigma = sysid.Parameter(bounds=(1, 50))
        self.rho = sysid.Parameter(bounds=(1, 100))
        self.beta = sysid.Parameter(bounds=(0.1, 10))
        self.x0 = sysid.Parameter(bounds=([-30, -30, 0], [30, 30, 60]))

    def initial(self):
        return self.x0

    def forward(self, t, state):
        x, y, z = state
        return torch.stack([self.sigma * (y - x), x * (self.rho - z) - y, x * y - self.beta * z])


def lorenz(seed=0):
    """A chaotic record with noise 1. ``loss`` and ``optimum`` are the truth's, which a fit should beat."""
    from scipy.integrate import solve_ivp

    def slope(t, state):
        x, y, z = state
        return 10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z

    t = np.linspace(0, 10, 201)
    states = solve_ivp(slope, (0, 10), (-8, 7, 27), "DOP853", t, rtol=1e-12, atol=1e-12).y
    noise = np.random.default_rng(seed).standard_normal(states.shape)
    table = dict(zip("xyz", states + noise, strict=True), t=t)
    truth = {"sigma": 10, "rho": 28, "beta": 8 / 3, "x0": (-8, 7, 27)}
    return Reference(Lorenz, partial(sysid.Data, table), float((noise**2).sum()), truth)


def _small(model, name, loss, *optimum):
    return name.removesuffix("_floudas"), Reference(model, partial(read, name), loss, {"p": optimum})


def _lynx_hare(*rates, **rest):
    return dict(zip(("growth", "predation", "death", "uptake"), rates, strict=True), **rest)


def _theoph(*logs):
    return dict(zip(("ke", "ka", "clearance"), np.exp(logs), strict=True))


SMALL = dict(
    [
        _small(IrreversibleChain, "irreversible_chain", 1.185845e-6, 5.00349, 1.00000),
        _small(ReversibleChain, "reversible_chain", 1.889756e-7, 3.99998, 2.00002, 40.0128, 20.0066),
        _small(GasOil, "gasoil_floudas", 2.655666e-3, 12.2140, 7.97983, 2.22162),
        _small(Bellman, "bellman", 22.03094, 4.57043e-6, 2.78448e-4),
        _small(Methanol, "methanol_floudas", 0.1069306, 5.24072, 1.21764, 0, 0, 0),
        _small(LotkaVolterra, "lotka_volterra", 1.249237e-3, 3.24343, 0.920898),
        _small(Pinene, "pinene", 19.87217, 5.92585e-5, 2.96340e-5, 2.04728e-5, 27.4468e-5, 3.99795e-5),
    ],
    lynx_hare=Reference(
        LynxHare,
        sysid.datasets.lynx_hare,
        590.5751,
        _lynx_hare(0.480615, 0.0248199, 0.927412, 0.0275740, x0=(34.9214, 3.84864)),
    ),
)

NIST = {
    "misra1a": Reference(
        partial(Saturation, (1, 1e4), (1e-6, 1)),
        partial(read, "nist_misra1a"),
        1.2455138894e-1,
        {"b1": 2.3894212918e2, "b2": 5.5015643181e-4},
    ),
    "boxbod": Reference(
        partial(Saturation, (0.1, 1e4), (1e-3, 100)),
        partial(read, "nist_boxbod"),
        1.1680088766e3,
        {"b1": 2.1380940889e2, "b2": 5.4723748542e-1},
    ),
    "rat42": Reference(
        Rat42,
        partial(read, "nist_rat42"),
        8.0565229338,
        {"b1": 7.2462237576e1, "b2": 2.6180768402, "b3": 6.7359200066e-2},
    ),
}

REAL = {
    "theoph_pooled": Reference(
        Theophylline, partial(read, "theoph"), 274.4491, _theoph(-2.52424, 0.39923, -3.24826)
    ),
    "theoph_subject_1": Reference(
        Theophylline, lambda: read("theoph")[1], 4.28601, _theoph(-2.91961, 0.57516, -3.91586)
    ),
    "theoph_per_subject": Reference(partial(Theophylline, range(1, 13)), partial(read, "theoph"), 47.0658),
    "tclab_step": Reference(partial(TCLab, 22.84), lambda: read("tclab")["step"], 22.2822),
    "tclab_sine": Reference(partial(TCLab, 22.2), lambda: read("tclab")["sine"], 60.8329),
    "tanks": Reference(
        Tanks,
        lambda: read("cascaded_tanks")["train"],
        70.332,
        {"k": (0.037789, 0.055700, 0.053303, 0.035228), "k5": 1.3432, "c": -1.9027, "x0": (6.0643, 7.1840)},
    ),
    "silverbox": Reference(
        Silverbox,
        silverbox_data,
        7.2558e-4,
        {"a": 1.84286e5, "b": 1.86138e5, "c": 41.920, "k3": 7.2777e5, "u0": 0.0082424, "y0": 0.0028378},
    ),
    "lynx_hare_lognormal": Reference(
        LogNormalLynxHare,
        sysid.datasets.lynx_hare,
        122.4559,
        _lynx_hare(0.538058, 0.0270749, 0.800042, 0.0238055, x0=(34.6202, 5.80615), sigma=(0.21833, 0.21588)),
    ),
    "dow": Reference(
        DowReactor, dow_data, 78.915, {"k1": 1.8944, "k2": 2.7567, "K1_ratio": 0.006097, "K3_ratio": 0.004728}
    ),
    "boehm": Reference(
        Boehm,
        partial(read, "petab_boehm"),
        138.22200,
        {
            "k_deg": 0.026982514,
            "k_exp_hetero": 1.00067974e-5,
            "k_exp_homo": 0.0061702281,
            "k_imp_hetero": 0.016367918,
            "k_imp_homo": 97749.379,
            "k_phos": 15766.507,
            "sigma": (3.8526120, 6.5914782, 3.1527128),
        },
    ),
}

IVP = {"robertson": Robertson, "hires": Hires, "akzo": Akzo}
