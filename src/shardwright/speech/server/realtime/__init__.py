"""The transcription sessions of OpenAI's realtime API, on a live stream."""
