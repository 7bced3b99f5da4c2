"""Policies for models that have none, found by watching a shrunken copy run and proved by experiments on it."""
