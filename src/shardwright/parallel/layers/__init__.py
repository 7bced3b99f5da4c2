"""The replacement modules."""
