"""Marking cases of a test: the costliest, and those that an old release of a library cannot serve."""

from importlib.metadata import version

import pytest
from packaging.version import Version


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def slow_but(values, *kept):
    return [value if value in kept else slow(value) for value in values]


def slow_if(condition, *values):
    return slow(*values) if condition else pytest.param(*values)


def broken_before(library, release, reason):
    """The case must fail on older releases, by the library's own fault, and pass on all others."""
    return pytest.mark.xfail(Version(version(library)) < Version(release), reason=reason, strict=True)


def from_transformers(name):
    """A class that only newer releases have. Without it, there is no stock model to compare with."""
    import transformers

    found = getattr(transformers, name, None)
    if found is None or getattr(found, "is_dummy", False):  # A dummy stands for one that needs another library.
        pytest.skip(f"transformers {transformers.__version__} has no usable {name}")
    return found
