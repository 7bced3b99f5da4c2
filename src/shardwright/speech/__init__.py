"""Fast transcription."""
