"""Solving differential equations: the compiled steppers, and the torchdiffeq engine."""
