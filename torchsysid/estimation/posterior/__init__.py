"""Draws from the posterior of any model, by adaptive Metropolis-Hastings."""
