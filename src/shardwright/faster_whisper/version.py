"""Programs read the version to learn which options there are, so it is that of the interface."""

__version__ = "1.2.1"
