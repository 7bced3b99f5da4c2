"""The engine: requests, the scheduler, recordings and live streams."""
