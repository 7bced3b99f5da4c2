"""Saved models and checkpoints: their folders, their weight files, and the hub."""
