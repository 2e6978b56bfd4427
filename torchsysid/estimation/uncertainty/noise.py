"""Random measurements of an ODE model whose ``observe`` returns a distribution."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from torchsysid.core.calling import Calling
from torchsysid.estimation.simulation import Simulator
from torchsysid.filtering.drawing import Drawing
from torchsysid.models.laws import as_law, draw
from torchsysid.ode.eager import EagerSystem


def measurement_draws(
    simulator: Simulator, theta: Tensor, values: Tensor, count: int, *, seed: int, fresh: bool
) -> Iterator[tuple[int, Tensor]]:
    """Each row's position in the data and its ``[count, outputs]`` draws, given the simulator's ``values``.

    Unless ``fresh``, all rows use the same random numbers, so that their quantiles make a smooth curve.
    """
    objective = simulator.objective
    system, schedule = objective.engine.system, objective.schedule
    eager, generator = EagerSystem(system), torch.Generator(theta.device).manual_seed(seed)
    for job, local in enumerate(objective.work(theta[None]).theta):
        first, stop = schedule.spans[job, :2]
        elapsed, times = schedule.rows[first:stop, :2].T
        inputs = eager.inputs(schedule.segments[schedule.segments_at(job, elapsed.cpu().numpy())], elapsed)
        for row, t, u in zip(schedule.source[first:stop].tolist(), times, inputs, strict=True):
            arguments = [part.clone() for part in (t, values[row, : system.n], *[u] * bool(len(u)))]
            source = generator if fresh else generator.manual_seed(seed)
            with torch.no_grad(), Calling(system.free.stand_ins(local), theta.device), Drawing(source):
                draws = draw(as_law(system.model.observe(*arguments)), (count,))
            yield row, draws.double().reshape(count, -1)
