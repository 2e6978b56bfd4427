"""Optimizers that search inside bounds and need no gradients. They know nothing of dynamics."""

__all__: list[str] = []
