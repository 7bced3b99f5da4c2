"""Languages, characters, normalised text and error rates."""
