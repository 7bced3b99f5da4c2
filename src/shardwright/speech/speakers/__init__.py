"""Who speaks when: speaker diarization, which needs nothing of the model that writes the text."""
