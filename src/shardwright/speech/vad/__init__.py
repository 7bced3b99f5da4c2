"""Voice detection, and the windows that recordings are cut into."""
