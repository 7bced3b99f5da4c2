"""What an optimiser needs, and which rank steps each parameter for one that needs it whole."""
