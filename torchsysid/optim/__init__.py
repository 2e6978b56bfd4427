"""Optimizers that search inside bounds and need no gradients. They know nothing of dynamics."""

from torchsysid.optim.bounding import bounded
from torchsysid.optim.gpo import GPO
from torchsysid.optim.population import vmap_closure
from torchsysid.optim.random_search import AdaptiveRandomSearch
from torchsysid.optim.spsa import SPSA

__all__ = ["GPO", "SPSA", "AdaptiveRandomSearch", "bounded", "vmap_closure"]
