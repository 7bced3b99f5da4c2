"""The public functions of training, and `ParallelModel`."""
