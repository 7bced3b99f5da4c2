"""Shrunken copies of a model, inputs for them, and how far their numbers are from the stock model's."""
