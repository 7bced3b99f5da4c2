"""Whisper inference."""
