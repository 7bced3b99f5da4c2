"""The one `SpeechModel` of all families that turn a whole window into tokens in one go."""
