"""Read torchdiffeq's arguments. Whatever is not understood here is torchdiffeq's to solve or to refuse."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import _get_current_function_mode_stack

from torchsysid.core.calling import CPU
from torchsysid.ode.kernel.layout import END, LONGEST_STEP, ROW, Settings
from torchsysid.ode.schedule import Schedule, with_spare

#: The methods that promise a tolerance and no particular steps.
ADAPTIVE = (None, "dopri5", "dopri8", "bosh3", "fehlberg2", "adaptive_heun")
#: Steps for a member, unless ``max_num_steps`` allows fewer. Each output time adds ``STEPS_PER_TIME``.
MAX_STEPS, STEPS_PER_TIME = 1_000_000, 100

_DTYPES = (torch.float32, torch.float64)
_CALLBACKS = ("callback_step", "callback_accept_step", "callback_reject_step")
# These tune torchdiffeq's way to the tolerance, and leave the solution as it is.
_HINTS = frozenset(("first_step", "safety", "ifactor", "dfactor", "dtype"))
_OPTIONS = _HINTS | {"max_step", "max_num_steps", "step_t", "jump_t"}


class Grid(NamedTuple):
    """The output times as the kernel's tables, indexed by whether the function reads the time."""

    schedules: tuple[Schedule, Schedule]
    ends: tuple[Schedule, Schedule]  # the same with the last row alone
    later: Schedule  # without the first row
    backwards: bool
    length: int


class Request(NamedTuple):
    """A call that the kernel can honour."""

    parts: tuple[Tensor, ...]
    grid: Grid
    settings: Settings


def read(func: Any, y0: Any, t: Any, rtol: Any, atol: Any, method: Any, options: Any) -> Request | None:
    """The request, or None if the call is for torchdiffeq."""
    parts = y0 if isinstance(y0, tuple) else (y0,)
    if method not in ADAPTIVE or not parts or not all(map(_is_plain, (*parts, t))) or t.ndim != 1:
        return None
    if is_transformed() or _has_callbacks(func) or (options and not options.keys() <= _OPTIONS):
        return None
    options = options or {}
    stops = b"".join(_as_bytes(options[key]) for key in ("step_t", "jump_t") if options.get(key) is not None)
    grid = _grid(t.numpy(force=True).tobytes(), t.dtype, stops, float(options.get("max_step", math.inf)))
    rtol, atol = _tightest(rtol, parts), _tightest(atol, parts)
    if grid is None or not (0 <= rtol < math.inf and 0 <= atol < math.inf):
        return None
    steps = MAX_STEPS + STEPS_PER_TIME * grid.length
    if "max_num_steps" in options:  # torchdiffeq counts them anew for each output time
        steps = min(steps, int(options["max_num_steps"]) * (grid.length - 1))
    return Request(parts, grid, Settings(max(rtol, 1e-14), atol, float(steps), 0.0))


def is_transformed() -> bool:
    """Whether ``torch.func``, forward mode or a tracer, ours or torch's, needs to see each operation."""
    return (
        torch.compiler.is_compiling()
        or torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
        or any(type(mode).__module__.startswith("torchsysid") for mode in _get_current_function_mode_stack())
        or torch._C._is_tracing()  # type: ignore[attr-defined]
    )


def _is_plain(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype in _DTYPES and value.is_cpu and value.numel() > 0


def _has_callbacks(func: Any) -> bool:
    kind, attributes = type(func), getattr(func, "__dict__", ())
    return any(name in attributes or hasattr(kind, name) for name in _CALLBACKS)


def _as_bytes(times: Any) -> bytes:
    return torch.as_tensor(times, dtype=torch.float64).numpy(force=True).tobytes()


def _tightest(tolerance: Any, parts: tuple[Tensor, ...]) -> float:
    if isinstance(tolerance, float | int):
        return float(tolerance)
    if isinstance(tolerance, tuple | list):
        return min(_tightest(item, parts) for item in tolerance) if len(tolerance) == len(parts) else math.nan
    return float(torch.as_tensor(tolerance, dtype=torch.float64).detach().min())


@lru_cache(16)
def _grid(raw: bytes, dtype: torch.dtype, stops: bytes, max_step: float) -> Grid | None:
    times = np.frombuffer(raw, np.float32 if dtype == torch.float32 else np.float64).astype(np.float64)
    if len(times) < 2 or not np.isfinite(times).all() or not max_step > 0:
        return None
    sign = 1.0 if times[1] > times[0] else -1.0
    if not (sign * np.diff(times) > 0).all():
        return None
    elapsed, knots = sign * (times - times[0]), sign * (np.frombuffer(stops) - times[0])
    starts = np.unique(np.append(knots[(knots > 0) & (knots < elapsed[-1])], 0.0))
    rows = with_spare(elapsed[:, None]), np.array([0, len(elapsed)])
    segments = with_spare(starts[:, None]), np.array([0, len(starts)])
    timed = Schedule.from_tables(*rows, *segments, times[:1], np.arange(len(times)), CPU)
    job = timed.jobs[0].tolist()
    untimed, timed = (_with(timed, LONGEST_STEP, min(job[limit], max_step)) for limit in (END, LONGEST_STEP))
    ends = _with(untimed, ROW, len(times) - 1), _with(timed, ROW, len(times) - 1)
    return Grid((untimed, timed), ends, _with(timed, ROW, 1), sign < 0, len(times))


def _with(schedule: Schedule, column: int, value: float) -> Schedule:
    jobs = schedule.jobs.numpy().copy()
    jobs[0, column] = value
    return replace(schedule, jobs=torch.from_numpy(jobs))
