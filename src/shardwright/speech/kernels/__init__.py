"""Tensor functions, each with a plain reference."""
