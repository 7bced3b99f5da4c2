"""Planning a rewrite, applying it and undoing it."""
