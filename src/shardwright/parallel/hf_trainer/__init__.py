"""`parallel_trainer`: a transformers Trainer whose model is spread by a layout."""
