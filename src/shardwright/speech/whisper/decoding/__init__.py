"""The search for the text of one window."""
