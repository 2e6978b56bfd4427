"""The Gaussian process itself. This is the only module that imports BoTorch."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from gpytorch import settings
from gpytorch.constraints import Positive
from gpytorch.kernels import Kernel
from gpytorch.likelihoods import FixedNoiseGaussianLikelihood
from gpytorch.means import ZeroMean
from gpytorch.mlls import ExactMarginalLogLikelihood
from linear_operator.utils.errors import NanError, NotPSDError
from torch import Tensor, nn


@contextmanager
def _keeping_gpytorch_defaults() -> Iterator[None]:
    """Undo what importing BoTorch does to GPyTorch's settings, which the user's own models may rely on."""
    fast = settings.fast_computations
    slots = [(flag, "_default") for flag in (fast.covar_root_decomposition, fast.log_prob, fast.solves)]
    limits = settings.cholesky_max_tries, settings.max_cholesky_size, settings.max_eager_kernel_size
    slots += [(limit, "_global_value") for limit in limits]
    before = [getattr(*slot) for slot in slots]
    with warnings.catch_warnings():
        yield
    for slot, value in zip(slots, before, strict=True):
        setattr(*slot, value)


with _keeping_gpytorch_defaults():
    from botorch.exceptions import ModelFittingError
    from botorch.models import SingleTaskGP
    from botorch.optim.fit import fit_gpytorch_mll_scipy

FIT_ERRORS = (ModelFittingError, NanError, NotPSDError, torch.linalg.LinAlgError)

_LEAST_NOISE = 1e-3
_FIT_OPTIONS = {"maxiter": 8, "maxfun": 10, "ftol": 1e-3}  # short, since each fit goes on from the last


@contextmanager
def _exact_and_quiet() -> Iterator[None]:
    """BoTorch's settings for as long as we need them. Added jitter and a cut-short fit are no news here."""
    with (
        settings.fast_computations(False, False, False),
        settings.cholesky_max_tries(6),
        settings.max_cholesky_size(4096),
        settings.max_eager_kernel_size(4096),
        warnings.catch_warnings(action="ignore"),
    ):
        yield


class BowlKernel(Kernel):
    """A random quadratic plus a smooth remainder, which is how a loss looks around its minimum.

    Each axis is first stretched on one side and squeezed on the other by a learnt amount, because a
    likelihood is lopsided in a variance or a persistence near its limit. ``whiten`` then removes the
    correlation between the axes. ``raw`` holds the logs of the remainder's size, the quadratic's size
    and ``n`` length scales, and then the ``n`` stretches.
    """

    def __init__(self, raw: Tensor, whiten: Tensor) -> None:
        super().__init__()
        self.raw = nn.Parameter(raw.clone())
        self.whiten = whiten

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Tensor:
        n = len(self.whiten)
        remainder, quadratic, lengths, stretch = self.raw.split([1, 1, n, n])

        def warp(x: Tensor) -> Tensor:
            bend = stretch * x  # three terms of expm1(bend) / stretch: monotone, and without overflow
            return (x * (1 + bend * (0.5 + bend / 6))) @ self.whiten

        z1, z2 = warp(x1), warp(x2)
        a, b = z1 / lengths.exp(), z2 / lengths.exp()
        if diag:
            inner, distance = (z1 * z2).sum(-1), (a - b).square().sum(-1)
        else:
            inner = z1 @ z2.mT
            distance = a.square().sum(-1, keepdim=True) + b.square().sum(-1).unsqueeze(-2) - 2 * a @ b.mT
        return (2 * remainder - distance / 2).exp() + (2 * quadratic).exp() * (1 + inner).square()


class Surrogate:
    """A Gaussian process through targets of order one at inputs of order one.

    Args:
        x, y: ``[m, n]`` inputs and ``[m]`` targets.
        slack: ``[m]`` standard deviations by which each target may be missed, on top of the noise.
        whiten: ``[n, n]``, see ``BowlKernel``.
        hyper: the log of the noise's standard deviation and then the kernel's ``raw``.
        refit: whether to move ``hyper`` towards its posterior mode.

    Raises one of ``FIT_ERRORS`` where the linear algebra breaks down.
    """

    @torch.inference_mode(False)
    def __init__(self, x: Tensor, y: Tensor, slack: Tensor, whiten: Tensor, hyper: Tensor, refit: bool):
        x, y, slack, whiten = (part.clone() for part in (x, y, slack, whiten))  # out of inference mode
        centre, spread = prior(len(whiten))
        lower, upper = centre - 4 * spread, centre + 4 * spread
        lower[0], upper[0] = math.log(_LEAST_NOISE), 0.0
        hyper = hyper.clamp(lower, upper)
        with _exact_and_quiet():
            kernel = BowlKernel(hyper[1:], whiten)
            likelihood = FixedNoiseGaussianLikelihood(
                slack.square(), learn_additional_noise=True, noise_constraint=Positive(torch.exp, torch.log)
            ).to(x)
            log_variance = likelihood.second_noise_covar.raw_noise
            log_variance.data.fill_(2 * hyper[0])
            model: Any = SingleTaskGP(
                x, y[:, None], None, likelihood, kernel, mean_module=ZeroMean(), outcome_transform=None
            )
            evidence = ExactMarginalLogLikelihood(likelihood, model)

            @torch.enable_grad()
            def loss_and_gradients() -> tuple[Tensor, tuple[Tensor, ...]]:
                surprise = (torch.cat([log_variance / 2, kernel.raw]) - centre) / spread
                loss = surprise.square().sum() / (2 * len(y)) - evidence(model(x), y)
                return loss, torch.autograd.grad(loss, [log_variance, kernel.raw])

            if refit:
                parameters = {"noise": log_variance, "kernel": kernel.raw}
                bounds: Any = {"noise": (2 * lower[0], 2 * upper[0]), "kernel": (lower[1:], upper[1:])}
                fit_gpytorch_mll_scipy(evidence, parameters, bounds, loss_and_gradients, options=_FIT_OPTIONS)
            model.requires_grad_(False)
            model.posterior(x[:1])  # fills the caches
            self._weights = model.prediction_strategy.mean_cache
        if not self._weights.isfinite().all():
            raise NanError("the Gaussian process has no finite mean")
        self._model, self._kernel, self._x = model, kernel, x
        self.hyper = torch.cat([log_variance / 2, kernel.raw])
        self.noise = self.hyper[0].exp().item()

    def mean(self, x: Tensor) -> Tensor:
        """The posterior mean at ``[P, n]`` inputs, at a small part of the cost of ``posterior``."""
        return self._kernel.forward(x, self._x) @ self._weights

    def posterior(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The ``[P]`` mean and ``[P, P]`` covariance of the noise-free function."""
        with _exact_and_quiet():
            law = self._model.posterior(x).distribution
            return law.mean, law.covariance_matrix


def prior(n: int) -> tuple[Tensor, Tensor]:
    """The means and standard deviations of the normal prior on ``Surrogate.hyper``."""
    rows = [(math.log(0.03), 1.5), (math.log(0.5), 1.5), (0.0, 1.0)]
    rows += [(math.log(n / 3) / 2, 0.6)] * n + [(0.0, 0.7)] * n
    centre, spread = torch.tensor(rows, dtype=torch.float64, device="cpu").T
    return centre, spread
