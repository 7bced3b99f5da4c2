"""Training a model across many devices, with the numbers of one."""
