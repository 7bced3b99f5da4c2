"""The Whisper family: its network, its search, and how it follows a long recording."""
