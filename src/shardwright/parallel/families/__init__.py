"""One data file per model family, and the registry."""
