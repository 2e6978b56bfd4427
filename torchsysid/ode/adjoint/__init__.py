"""Gradients at the cost of a few solves, however many parameters there are: the explicit steps in reverse."""
