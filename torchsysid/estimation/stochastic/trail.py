"""What a search leaves in the result for its plots, as plain tensors that can be saved."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from torchsysid.estimation.stochastic.search import Searcher
from torchsysid.optim.gaussian_process.search import Search, Settings


def trail_of(searcher: Searcher) -> dict[str, Any]:
    """The estimates by iteration and, after GPO, its evaluations and its model of the loss."""
    if not searcher.trail:
        return {}
    steps, estimates = zip(*searcher.trail, strict=True)
    details = {"steps": torch.tensor(steps, device="cpu"), "estimates": torch.stack(estimates)}
    search = searcher.latest
    if search is not None and (ridges := _ridges(search, searcher.settings)) is not None:
        points, *curves = ridges
        values = searcher.box.from_unit(points).diagonal(dim1=0, dim2=2).T
        details["surrogate"] = torch.stack([values, *curves])
        details.update(points=searcher.box.from_unit(search.points), losses=search.losses)
    return details


def _ridges(search: Search, settings: Settings) -> list[Tensor] | None:
    """For each entry a line through the estimate on which the others follow it: ``[n, points, n]``.

    With it come the surrogate's mean loss and both ends of its 95% band, each ``[n, points]``.
    """
    if search.hyper is None:
        return None
    from torchsysid.optim.gaussian_process.landscape import FIT_ERRORS

    along = torch.linspace(-1, 1, 41, dtype=torch.float64, device="cpu")[:, None]
    points = search.estimate + along * (search.shape / search.region.width[:, None])[:, None]
    points = points.clamp(search.lower, search.upper)
    try:
        landscape = search.landscape(settings)
        laws = [landscape.posterior(line) for line in points]
    except FIT_ERRORS:
        return None
    mean = torch.stack([mean for mean, _ in laws])
    band = 1.96 * torch.stack([covariance.diagonal() for _, covariance in laws]).clamp(min=0).sqrt()
    return [points, *(landscape.to_loss(heights) for heights in (mean, mean - band, mean + band))]
