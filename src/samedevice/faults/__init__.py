"""What is wrong with a refused call, read from its arguments."""
