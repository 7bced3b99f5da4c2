"""The command: one thin file per subcommand, and all terminal output."""
