"""Checks that a rewritten model computes what the stock one does."""
