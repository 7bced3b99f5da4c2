"""Timing a user's own text: it is matched against the words that a model heard, and takes their times."""
