"""One walker over Python objects, and what is built on it."""
