"""The passes that rewrite a model, and one training step."""
