"""Particle filters and the smoother."""
