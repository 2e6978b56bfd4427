"""Fits without gradients, for losses with noise: the search, its checks and its standard errors."""
