"""Parallel training, and the order of all transforms."""
