"""Following a recording from window to window."""
