"""What both wings need: checks on values, processes, files, and what the processor offers."""
