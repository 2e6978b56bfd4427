"""A stiff model with fitted noise: Boehm's STAT5 dimerisation"""

from __future__ import annotations

import logging
import statistics
from functools import partial

import amici.sim.sundials as sundials
import numpy as np
import pypesto.optimize
import pypesto.petab
import torch

import torchsysid as sysid
from benchmarks.harness import (
    Row,
    accuracies,
    duration,
    empty_cache,
    loosest,
    relative_error,
    side_by_side,
    timed,
)
from tests.problems import REAL
from tests.reference_data import data_path

BOEHM = REAL["boehm"]
CANDIDATES, CHECKED, STARTS, SEEDS = 1024, 128, 64, 5


def pesto_problem(folder):
    """AMICI compiles the model from its PEtab files. Its parameters come in our order."""
    yaml = data_path("petab_boehm/Boehm_JProteomeRes2014.yaml")
    importer = pypesto.petab.PetabImporter.from_yaml(str(yaml), output_folder=f"{folder}/model")
    problem = importer.create_problem(verbose=False)
    problem.objective(np.array(importer.petab_problem.x_nominal_free_scaled))  # fills in the constants
    return problem


def amici_losses(objective, theta):
    """``losses(rtol)``, through AMICI's own loop over simulations and with nothing else reported."""
    solver, conditions = objective.amici_solver.clone(), []
    solver.set_sensitivity_order(sundials.SensitivityOrder.none)
    solver.set_return_data_reporting_mode(sundials.RDataReporting.likelihood)
    for row in np.log10(theta):
        conditions.append(sundials.ExpData(objective.edatas[0]))
        conditions[-1].free_parameters = tuple(row)

    def losses(rtol):
        solver.set_relative_tolerance(rtol)
        solver.set_absolute_tolerance(rtol / 100)
        results = sundials.run_simulations(
            objective.amici_model, solver, conditions, failfast=False, num_threads=torch.get_num_threads()
        )
        return [-result.llh for result in results]

    return losses


def likelihoods(objective, where, theta):
    ours = partial(sysid.Problem(BOEHM.model(), BOEHM.data()).losses, torch.from_numpy(theta))
    first, losses = timed(ours)
    checked = amici_losses(objective, theta[:CHECKED])
    truth = checked(1e-13)
    error = relative_error(losses[:CHECKED], truth)
    rtol = loosest(lambda rtol: relative_error(checked(rtol), truth), error)
    seconds = side_by_side(ours, partial(amici_losses(objective, theta), rtol))
    note = accuracies(error, relative_error(checked(rtol), truth), first)
    return Row(f"the likelihood of 1,024 candidates {where}", "AMICI", *seconds, 3, note)


def multistart(problem):
    """The losses of Fides' local fits."""
    starts = np.random.default_rng(0).uniform(problem.lb_full, problem.ub_full, (STARTS, problem.dim_full))
    problem.set_x_guesses(starts)
    cores = torch.get_num_threads()
    engine = pypesto.engine.MultiProcessEngine(cores) if cores > 1 else None
    optimizer = pypesto.optimize.FidesOptimizer(verbose=logging.ERROR)
    return pypesto.optimize.minimize(
        problem, optimizer, STARTS, engine=engine, progress_bar=False
    ).optimize_result.fval


def whole_fit(problem, compiling):
    def reached(losses):
        return sum(float(loss) <= BOEHM.loss + 0.1 for loss in losses)

    data = BOEHM.data()
    first, _ = timed(partial(sysid.fit, BOEHM.model(), data, seed=0))
    fits = [timed(partial(sysid.fit, BOEHM.model(), data, seed=seed)) for seed in range(SEEDS)]
    theirs, losses = timed(partial(multistart, problem))
    note = (
        f"within 0.1 of the optimum: {reached(result.loss for _, result in fits)} of {SEEDS} seeds against "
        f"{reached(losses)} of {STARTS} starts; our first call {duration(first)}; AMICI first compiles for "
        f"{duration(compiling)}"
    )
    ours = statistics.median(seconds for seconds, _ in fits)
    return Row("`fit`", f"{STARTS} starts of pyPESTO with AMICI and Fides", ours, theirs, 5, note)


def run() -> list[Row]:
    logging.disable(logging.ERROR)  # AMICI reports every candidate that fails
    rng, optimum = np.random.default_rng(0), np.log10(np.hstack(list(BOEHM.optimum.values())))
    near = 10 ** (optimum + rng.uniform(-1, 1, (CANDIDATES, 9))).clip(-5, 5)
    anywhere = 10 ** rng.uniform(-5, 5, (CANDIDATES, 9))
    with empty_cache() as folder:
        compiling, problem = timed(partial(pesto_problem, folder))
        return [
            likelihoods(problem.objective, "within a decade of the optimum", near),
            likelihoods(problem.objective, "from the whole box", anywhere),
            whole_fit(problem, compiling),
        ]
