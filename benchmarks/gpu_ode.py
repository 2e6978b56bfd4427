"""Losses of ODE models on a GPU"""

from __future__ import annotations

import os
from functools import partial
from unittest import SkipTest

import torch
import torchdiffeq

import torchsysid as sysid
from benchmarks.harness import Row, accuracies, empty_cache, loosest, relative_error, side_by_side, timed

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

from benchmarks.ode_losses import CASES, Model
from benchmarks.with_jax import diffrax, jax, jnp, solve

MILLION, CHECKED = 1_000_000, 256


def finished(call, *args):
    result = call(*args)
    torch.cuda.synchronize()
    return result


def with_diffrax(case, solver):
    (t, y), start = case.record(), jnp.array(case.start)

    def loss(p, rtol):
        x = solve(partial(case.slope, jnp), solver, start, t[0], t, p, rtol, rtol * abs(y).max() / 100)
        return ((x - y) ** 2).sum()

    compiled = jax.jit(jax.vmap(loss, in_axes=(0, None)))
    return lambda theta, rtol: torch.from_dlpack(compiled(jnp.from_dlpack(theta), rtol).block_until_ready())


def with_torchdiffeq(case):
    t, y = (torch.from_numpy(part).cuda() for part in case.record())

    def losses(theta, rtol):
        p, start = theta.T.contiguous().unbind(), y.new_tensor(case.start)[:, None].expand(-1, len(theta))

        def slope(t, x):
            return torch.stack(case.slope(torch, t, x.unbind(), p))

        x = torchdiffeq.odeint(slope, start, t, rtol=rtol, atol=rtol * y.abs().max().item() / 100)
        return finished(lambda: ((x - y[..., None]) ** 2).sum((0, 1)))

    return losses


def problems(case):
    """On the GPU and on the CPU."""
    on_cpu = case.problem()
    return sysid.Problem(Model(case).cuda(), on_cpu.data), on_cpu


def candidates(case, count):
    unit = torch.rand(count, len(case.rates), dtype=torch.float64, generator=torch.Generator().manual_seed(1))
    return (torch.tensor(case.rates, dtype=torch.float64) * (0.7 + 0.6 * unit)).cuda()


def million(case):
    theta, (problem, on_cpu) = candidates(case, MILLION), problems(case)
    ours = partial(finished, problem.losses, theta)
    first, losses = timed(ours)
    few = theta[:CHECKED].clone()
    truth = sysid.Problem(on_cpu.model, on_cpu.data, rtol=1e-13).losses(few.cpu())
    error = relative_error(losses[:CHECKED].cpu(), truth)
    peers = {f"diffrax {name}": with_diffrax(case, getattr(diffrax, name)()) for name in ("Tsit5", "Dopri8")}
    peers["torchdiffeq"] = with_torchdiffeq(case)

    def their_error(peer, rtol):
        return relative_error(peer(few, rtol).cpu(), truth)

    rtols = {name: loosest(partial(their_error, peer), error) for name, peer in peers.items()}
    seconds, *theirs = side_by_side(ours, *(partial(peers[name], theta, rtols[name]) for name in peers))
    fastest, name = min(zip(theirs, peers, strict=True))
    note = (
        f"{accuracies(error, their_error(peers[name], rtols[name]), first)}; {torch.cuda.get_device_name()}"
    )
    return Row(f"a million candidates: {case.name}", name, seconds, fastest, 20, note)


def against_the_cpu(case, count):
    theta, (problem, on_cpu) = candidates(case, count), problems(case)
    seconds = side_by_side(
        partial(finished, problem.losses, theta), partial(on_cpu.losses, theta.cpu()), seconds=0.3
    )
    return Row(
        f"{count:,} candidates: {case.name}", f"torchsysid on {torch.get_num_threads()} cores", *seconds
    )


def run() -> list[Row]:
    if not torch.cuda.is_available():
        raise SkipTest("there is no GPU")
    with empty_cache(), torch.no_grad():
        rows = [million(CASES[k]) for k in (0, 2, 4)]
        return rows + [against_the_cpu(CASES[0], count) for count in (256, 2048, 16_384, MILLION)]
