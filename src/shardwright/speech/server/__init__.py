"""OpenAI's audio API and live transcription, as clients of an engine's scheduler."""
