"""Optimizers that search inside bounds and need no gradients. They know nothing of dynamics."""

from torchsysid.optim.gpo import GPO
from torchsysid.optim.random_search import AdaptiveRandomSearch

__all__ = ["GPO", "AdaptiveRandomSearch"]
