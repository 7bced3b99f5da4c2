"""The mesh, collectives and random state."""
