"""Loading shards, saving and resuming."""
