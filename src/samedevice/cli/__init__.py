"""The command line: a file per command, and the launcher."""
