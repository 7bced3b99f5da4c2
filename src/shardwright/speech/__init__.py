"""Audio, manifests, transcripts, subtitles and error rates."""
