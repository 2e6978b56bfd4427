"""Gaussian process optimisation of a noisy loss, free of ``torch.optim`` so that ``fit`` can drive it too."""
