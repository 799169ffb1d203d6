"""Finds files and reads them, without running their code or touching a GPU."""
