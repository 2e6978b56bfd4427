"""Runs the CUDA filter in Numba's simulator, on the CPU's tensors. It needs NUMBA_ENABLE_CUDASIM=1."""

import math
from types import SimpleNamespace

import numpy as np
import torch
from numba import cuda
from scipy.special import gammaln

import torchsysid as sysid
from tests.filtering.linear_gaussian import Adapted, Bootstrap, Scalar, vector_table, vector_truth
from tests.filtering.particle_checks import check_bookkeeping, check_draws
from torchsysid.compiler import cuda as target
from torchsysid.filtering import likelihood
from torchsysid.filtering.compiled import cuda as filters


def simulated(make, kinds, recipe, device):
    def launch(blocks, threads, *args):
        cuda.jit(make())[blocks, threads](*(a.numpy().reshape(-1) if torch.is_tensor(a) else a for a in args))

    return launch


if __name__ == "__main__":
    # On a GPU these give NaN or infinity, where Python's own raise.
    total = {name: getattr(np, name) for name in ("exp", "log", "log1p", "sqrt")}
    target.math = SimpleNamespace(**vars(math) | total | {"lgamma": gammaln})
    filters.CudaKernel, likelihood.cpu = simulated, filters

    truth = vector_truth(vector_table(9))["terms"].sum()
    for kind in (Bootstrap, Adapted):
        assert abs(check_bookkeeping(kind, 203) - truth) < 1
    for name in ("Poisson(3.5,)", "Binomial(400, 0.93)", "Gamma(4.5, 0.5)"):
        check_draws(name, 300)
    result = sysid.particle_filter(
        Bootstrap(), sysid.Data(vector_table(3, False)), particles=5, theta=[[math.nan], [0.7]]
    )
    assert result.log_likelihood.isfinite().tolist() == [False, True]
    path = sysid.simulate(Scalar(), np.arange(300), seed=0, engine="compiled")
    assert abs(np.std(path["y"] - path["x"]) - 0.7) < 0.12
    print("the simulator agrees")
