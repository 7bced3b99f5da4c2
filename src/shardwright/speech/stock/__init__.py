"""The general path: any speech recogniser of `transformers`, with its large products on our kernel."""
