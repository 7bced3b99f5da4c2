"""Parakeet and Granite's CTC model on our own kernels, without transformers."""
