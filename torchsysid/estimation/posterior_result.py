"""The module that a ``Posterior`` pickled by version 0.1.0 names. It stays so that such files open."""

from torchsysid.estimation.posterior.result import Posterior

__all__ = ["Posterior"]
