"""Fits a line to each rank's shard of the data. Run by torchrun, and imported for the one-process result."""

import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from torchsysid.optim import GPO, SPSA, AdaptiveRandomSearch, vmap_closure

X = torch.linspace(-1, 2, 20, dtype=torch.float64)[:, None]
Y = 1.5 * X - 0.5 + torch.sin(7 * X)
STEPS = {AdaptiveRandomSearch: 3, SPSA: 10, GPO: 2}


def fit(kind, style, rank, ranks, **options):
    """Only rank 0 has the seed and the start of the one-process run. The shards differ in size."""
    line = nn.Linear(1, 1, dtype=torch.float64)
    for parameter in line.parameters():
        nn.init.constant_(parameter, 0.1 + rank)
    model = DistributedDataParallel(line) if style.startswith("ddp") and dist.is_initialized() else line
    rows = slice(None) if ranks == 1 else [slice(7), slice(7, None)][rank]

    def loss():
        return (model(X[rows]) - Y[rows]).abs().pow(2.5).sum()

    closure = vmap_closure(model, loss)
    if not style.endswith("vmap"):
        closure = closure.__call__ if style.endswith("backward") else loss
    optimizer = kind(model.parameters(), seed=None if rank else 0, **options)
    for _ in range(STEPS[kind]):
        value = optimizer.step(closure)
    return [line.weight.item(), line.bias.item(), value.item()]


def fit_all(rank, ranks):
    styles = ("plain", "vmap", "ddp", "ddp backward", "ddp vmap")
    return {f"{kind.__name__} {style}": fit(kind, style, rank, ranks) for kind in STEPS for style in styles}


if __name__ == "__main__":
    dist.init_process_group("gloo")
    results = fit_all(dist.get_rank(), dist.get_world_size())
    if dist.get_rank() == 0:  # this would hang if it waited for the other rank
        results["alone"] = fit(SPSA, "plain", 0, 1, distributed=False)
    Path(sys.argv[1], f"{dist.get_rank()}.json").write_text(json.dumps(results))
    dist.barrier()
    os._exit(0)  # gloo's threads now and then abort an interpreter that shuts down in the usual way
