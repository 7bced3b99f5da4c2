"""`parallel_trainer`: a transformers Trainer whose model is sharded by a layout."""
