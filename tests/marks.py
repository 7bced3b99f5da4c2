"""Leaving the costliest cases of a test to `make test-slow`."""

import pytest


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def slow_but(values, *kept):
    return [value if value in kept else slow(value) for value in values]


def slow_if(condition, *values):
    return slow(*values) if condition else pytest.param(*values)
