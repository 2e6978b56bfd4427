"""What fresh filter runs say about an estimate: its bounds, its errors, and how far off it is."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from torchsysid.estimation.stochastic import lopsided
from torchsysid.estimation.stochastic.curvature import DOUBTFUL, MOST_ENTRIES, PATIENCE, Bowl, measure_bowl
from torchsysid.estimation.stochastic.repeats import RUNS, Repeats
from torchsysid.estimation.stochastic.ridge import Ridges
from torchsysid.optim.gaussian_process.region import Region
from torchsysid.optim.quadratic import coefficients

Loss = Callable[[Tensor], Tensor]

_CLEAR = 7.0  # a curvature of so many of its errors gives a standard error to within about 7%
_FAR = 2.0  # a gain from which the estimate is plainly on a slope, and no closer look is taken


@dataclass(frozen=True)
class Curvature:
    """The shape of the loss at an estimate, in unit coordinates.

    Attributes:
        on_bound: ``[n]``. These entries were held fixed.
        undetermined: ``[n]``. The loss hardly depends on these entries, or on a combination of them.
        covariance: ``[n, n]``, zero for both kinds.
        gain: how much lower the loss seems to be nearby. Infinite where that could not be measured.
        minimum: ``[n]``, where that lower loss is, if it was located. ``covariance`` then belongs to it.
        doubt: the gain that is expected to remain there.
    """

    on_bound: Tensor
    undetermined: Tensor
    covariance: Tensor
    gain: float
    minimum: Tensor | None = None
    doubt: float = math.inf


def curvature_at(
    loss: Loss,
    estimate: Tensor,
    repeats: Repeats,
    limits: tuple[Tensor, Tensor],
    deviations: Region,
    generator: torch.Generator,
    sparing: bool = False,
) -> Curvature:
    """Measure the loss about one standard error around ``estimate``. ``deviations`` is a guess at that.

    ``sparing`` takes as few as half the runs, for standard errors that scatter somewhat more.
    """
    on_bound = _on_bound(loss, estimate, repeats, limits, deviations)
    inner, nothing = (~on_bound).nonzero()[:, 0], estimate.new_zeros(len(estimate), len(estimate))
    if repeats.loss == math.inf or len(inner) > MOST_ENTRIES:
        return Curvature(on_bound, ~on_bound, nothing, math.inf)
    if not len(inner):
        return Curvature(on_bound, ~on_bound, nothing, 0.0)

    def inner_loss(points: Tensor) -> Tensor:
        return loss(estimate.repeat(len(points), 1).index_copy(1, inner, points))

    guess = Region(estimate[inner], deviations.shape[inner][:, inner])
    part = _inside(inner_loss, guess, repeats, (limits[0][inner], limits[1][inner]), generator, sparing)
    covariance = nothing.index_put((inner[:, None], inner), part.covariance)
    undetermined = torch.zeros_like(on_bound).index_copy(0, inner, part.undetermined)
    minimum = None if part.minimum is None else estimate.index_copy(0, inner, part.minimum)
    if part.gain < _FAR and len(estimate) <= lopsided.MOST_ENTRIES:
        known = covariance * ~undetermined * ~undetermined[:, None]
        ridges = Ridges(loss, estimate, known, repeats.loss, min(repeats.noise, 3.0), limits, generator)
        undetermined |= ridges.undetermined(on_bound)
    covariance *= ~undetermined * ~undetermined[:, None]
    return Curvature(on_bound & ~undetermined, undetermined, covariance, part.gain, minimum, part.doubt)


def _inside(
    loss: Loss,
    guess: Region,
    repeats: Repeats,
    limits: tuple[Tensor, Tensor],
    generator: torch.Generator,
    sparing: bool,
) -> Curvature:
    """The same for entries that are not on a bound, around the centre of ``guess``."""
    start, none = guess.centre, torch.zeros_like(guess.centre, dtype=torch.bool)
    points, losses = [start.expand(len(repeats.losses), -1)], [repeats.losses]
    noise = min(repeats.noise, 3.0)
    rise = max(0.3, 3 * noise)

    def recorded(added: Tensor) -> Tensor:
        points.append(added)
        losses.append(loss(added))
        return losses[-1]

    def bowl_within(room: Tensor, patience: int) -> Bowl | None:
        centre = start.clamp(limits[0] + room, limits[1] - room)
        at_centre = repeats.losses if torch.equal(centre, start) else recorded(centre.expand(RUNS, -1))
        axes, least = guess.root * math.sqrt(2 * rise), 10 * coefficients(len(start))
        bowl = measure_bowl(recorded, centre, at_centre, axes, room, rise, least, generator, patience)
        return bowl and bowl.seen_from(start - centre)

    # A likelihood often bends sharply at a bound, so keep off it. Move inwards if that leaves no room.
    clear = 0.7 * torch.minimum(start - limits[0], limits[1] - start).clamp(max=10)
    narrow, wide = (torch.maximum(clear, (k * guess.width).clamp(max=0.1)) for k in (1, 4))
    cramped, small = bool((wide > 1.5 * narrow).any()), len(start) <= lopsided.MOST_ENTRIES
    # What blurs a quadratic is often its lopsidedness, so the cubic may be tried before many more runs are.
    for patience in (1, PATIENCE) if small and sparing else (PATIENCE,):
        bowl = bowl_within(narrow, patience)
        if bowl is None:
            return Curvature(none, ~none, torch.zeros_like(guess.shape), math.inf)
        if bowl.clarity < _CLEAR and cramped:  # it may look flat only for lack of room
            wider = bowl_within(wide, patience)
            if wider and (wider.clarity > _CLEAR or wider.flat.sum() < bowl.flat.sum()):
                bowl = wider
        if small and bowl.gain < _FAR:
            runs = torch.cat(points), torch.cat(losses)
            if found := lopsided.measure_minimum(
                loss, start, bowl.least_covariance, runs, noise, limits, generator
            ):
                return Curvature(none, none, found.covariance, found.gain, found.point, found.doubt)
        if bowl.clarity >= DOUBTFUL:
            break
    assert bowl is not None
    return Curvature(none, bowl.undetermined, bowl.covariance, bowl.gain)


def _on_bound(
    loss: Loss, estimate: Tensor, repeats: Repeats, limits: tuple[Tensor, Tensor], deviations: Region
) -> Tensor:
    """``[n]``: the entries that lie on a bound and matter. One without effect may have drifted there."""
    below, above = estimate - limits[0], limits[1] - estimate
    on_bound = torch.minimum(below, above) < 0.05 * deviations.width.clamp(max=0.2)
    for entry in on_bound.nonzero()[:, 0]:
        across = estimate.repeat(RUNS // 3, 1)
        across[:, entry] += 0.9 if below[entry] <= above[entry] else -0.9
        change = Repeats(loss(across.clamp(*limits))).loss - repeats.loss
        on_bound[entry] = abs(change) > 0.1 + 1.5 * min(repeats.noise, 3.0)
    return on_bound
