"""Follow profile likelihoods (Venzon and Moolgavkar 1988; Raue et al. 2009)."""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence
from concurrent.futures import Executor
from functools import partial
from typing import Any

import numpy as np

from torchsysid.estimation.estimate import Estimate
from torchsysid.estimation.parallel import in_order
from torchsysid.estimation.progress import Bar
from torchsysid.estimation.uncertainty.fitted import Fitted
from torchsysid.estimation.uncertainty.profile import Profile, Profiles
from torchsysid.estimation.uncertainty.ray import Point, Ray
from torchsysid.estimation.uncertainty.refit import Refitter

#: Without a bound, a ray gives up at this multiple of the entry's size.
FAR = 1e4


class _Scale:
    """Physical values to and from the search scale."""

    def __init__(self, fitted: Fitted) -> None:
        box = fitted.box
        self.lower, self.upper, self.log, self.width, self.theta = (
            part.cpu().numpy() for part in (box.lower, box.upper, box.log, box.width, fitted.theta)
        )

    def of(self, theta: np.ndarray) -> np.ndarray:
        return np.where(self.log, np.log(theta), theta)

    def values(self, z: np.ndarray) -> np.ndarray:
        return np.clip(np.where(self.log, np.exp(z), z), self.lower, self.upper)


@np.errstate(all="ignore")
def profiles_of(
    result: Estimate, entries: Sequence[int], level: float, executor: Executor | None, progress: bool | None
) -> Profiles:
    """Here the points of all rays are fitted side by side. With an executor, each ray is a job."""
    fitted, unit = result.fitted, result.information.known_unit()
    scale = _Scale(fitted)
    rays = [_ray(result, scale, entry, sign, level) for entry in entries for sign in (-1, 1)]
    with Bar(progress, "profiles", "ends", len(rays)) as bar:
        follow = partial(_follow, fitted, result.loss, unit)
        if executor is None:
            follow(rays, bar)
        else:
            for k, (ray,) in enumerate(in_order(executor, follow, [[ray] for ray in rays])):
                rays[k] = ray
                bar.show(k + 1)
    least = result.loss - max(0.01 * unit, Refitter(fitted, result.loss).resolution())
    found = [_joined(result, scale, pair, level, least) for pair in zip(rays[::2], rays[1::2], strict=True)]
    if better := [profile.name for profile in found if profile.better is not None]:
        found_it = f"the profile of {better[0]} found a better optimum than the fit"
        warnings.warn(f"{found_it}. Its parameters are in .better", stacklevel=4)
    return Profiles({profile.name: profile for profile in found})


def _ray(result: Estimate, scale: _Scale, entry: int, sign: int, level: float) -> Ray:
    covariance, target = result.information.covariance, result.information.profile_quantile(level)
    z, stretch = scale.of(scale.theta), np.where(scale.log, scale.theta, 1.0)
    size = 1.0 if scale.log[entry] else abs(z[entry]) + 0.01 * scale.width[entry]
    limit = abs(scale.of(scale.upper if sign > 0 else scale.lower)[entry] - z[entry])
    reach, tangent = target * covariance.stderr[entry] / stretch[entry], np.zeros(len(z))
    if 0 < reach < math.inf:
        column = covariance.among(np.arange(len(z)), np.array([entry]))[:, 0] / stretch
        tangent = sign * np.where(covariance.undetermined, 0.0, column / column[entry])
        reach = min(reach, 2 * size) if scale.log[entry] else reach
    else:
        reach = 0.2 * size
    if math.isinf(limit):
        limit = 2 * math.log(FAR) if scale.log[entry] else FAR * max(size, reach)
    origin, noisy = {0.0: Point(0.0, result.loss, z)}, not result.fitted.is_ode
    return Ray(entry, sign, origin, tangent, float(min(reach, limit)), float(limit), target, noisy)


@np.errstate(all="ignore")
def _follow(fitted: Fitted, loss: float, unit: float, rays: list[Ray], bar: Bar | None = None) -> list[Ray]:
    refit, scale, live = Refitter(fitted, loss), _Scale(fitted), rays
    while asked := [(ray, *proposal) for ray in live for proposal in ray.proposals()]:
        live = list({id(ray): ray for ray, _, _ in asked}.values())
        if bar is not None:
            bar.show(len(rays) - len(live))
        starts = scale.values(np.array([start for _, _, start in asked]))
        ends, losses = refit(starts, np.array([ray.entry for ray, _, _ in asked]))
        heights = np.sign(losses - loss) * np.sqrt(np.abs(losses - loss) / unit)
        points = map(Point, heights.tolist(), losses.tolist(), scale.of(ends))
        for (ray, distance, _), point in zip(asked, points, strict=True):
            ray.add(distance, point)
    return rays


def _joined(result: Estimate, scale: _Scale, rays: tuple[Ray, Ray], level: float, least: float) -> Profile:
    entry, target = rays[0].entry, rays[0].target
    by_place = {ray.sign * distance: point for ray in rays for distance, point in ray.points.items()}
    points = [by_place[place] for place in sorted(by_place)]
    (lower, below), (upper, above) = (_end(result, scale, ray) for ray in rays)
    notes: list[Any] = [below, above]
    best, better = min(points, key=lambda point: point.loss), None
    if best.loss < least:
        better = result.split(scale.values(best.z))
        notes.append(
            f"There is a better optimum, with a loss of {best.loss:.7g} against {result.loss:.7g}, so this "
            "interval does not hold. Put .better into the model and fit with method='local'."
        )
    losses = np.array([point.loss for point in points])
    return Profile(
        name=result.names[entry],
        estimate=float(scale.theta[entry]),
        values=scale.values(np.array([point.z for point in points]))[:, entry],
        losses=losses,
        statistic=(losses - result.loss) / result.information.unit,
        level=level,
        threshold=target**2,
        interval=(lower, upper),
        better=better,
        message=" ".join(filter(None, notes)),
        log_scale=bool(scale.log[entry]),
    )


def _end(result: Estimate, scale: _Scale, ray: Ray) -> tuple[float, str]:
    """One end of the interval, and what needs saying about it."""
    entry, side, (inner, outer) = ray.entry, "upper" if ray.sign > 0 else "lower", ray.bracket()
    last, covariance = scale.values(ray.points[inner].z), result.information.covariance
    if math.isinf(ray.crossing()):
        bound = (scale.upper if ray.sign > 0 else scale.lower)[entry]
        reason = "the model fails beyond" if outer else "the data allow values as far as"
        place = (
            f"its bound, {bound:g}" if inner == ray.limit and math.isfinite(bound) else f"{last[entry]:.4g}"
        )
        return ray.sign * math.inf, f"The {side} end is open: {reason} {place}."
    z = ray.points[0].z.copy()
    z[entry] += ray.sign * ray.crossing()
    end = float(scale.values(z)[entry])
    gaps = np.abs(ray.points[inner].z - scale.of(np.stack([scale.lower, scale.upper]))).min(axis=0)
    blocked = (gaps < 1e-9 * scale.width) & (np.arange(len(z)) != entry)
    stopping, limiting = blocked & covariance.undetermined, blocked & ~covariance.on_bound
    if covariance.undetermined[entry] and stopping.any():
        reason = f"only the bound of {result.names[stopping.argmax()]} stops it, at {end:.4g}"
        return ray.sign * math.inf, f"The {side} end is open: {reason}."
    if limiting.any():
        return end, f"The {side} end depends on the bound of {result.names[limiting.argmax()]}."
    return end, ""
