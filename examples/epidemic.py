"""A stochastic epidemic that moves day by day, fitted to weekly counts of reported cases."""

import torch
from torch.distributions import Binomial, Poisson

import torchsysid as sysid

PEOPLE = 20_000.0
DAYS_ILL = 5.0


class Epidemic(sysid.StateSpace):
    """The state counts the susceptible, the infectious and the week's new cases."""

    states = ("susceptible", "infectious", "new")
    outputs = ("reported",)

    def __init__(self, reproduction=None, reporting=None):
        super().__init__()
        self.reproduction = sysid.Parameter(reproduction, bounds=(0.8, 4))
        self.reporting = sysid.Parameter(reporting, bounds=(0.05, 1))

    def initial(self):
        return torch.tensor([PEOPLE - 30, 30.0, 30.0])

    def transition(self, t, x):
        susceptible, infectious, new = x[0], x[1], 0.0
        for _ in range(7):
            risk = 1 - torch.exp(-self.reproduction / DAYS_ILL * infectious / PEOPLE)
            infected = Binomial(susceptible, risk).sample()
            recovered = Binomial(infectious, torch.tensor(1 / DAYS_ILL)).sample()
            susceptible, infectious = susceptible - infected, infectious + infected - recovered
            new = new + infected
        return torch.stack([susceptible, infectious, new])

    def observe(self, t, x):
        return Poisson(self.reporting * x[2] + 0.5)  # with a false report every other week


weeks = sysid.simulate(Epidemic(reproduction=1.5, reporting=0.3), range(20), seed=1)
print("Reported each week:", *weeks["reported"].astype(int))

result = sysid.fit(Epidemic(), sysid.Data(weeks[["t", "reported"]]), seed=0)
print(result)
print("The counts were simulated with reproduction = 1.5 and reporting = 0.3")
result.plot().savefig("epidemic.png", dpi=150)
print("Saved the plot as epidemic.png")
