"""Transcripts, and the formats in which they are written."""
