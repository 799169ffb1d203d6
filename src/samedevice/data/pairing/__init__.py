"""Which files of several fields belong to one sample."""
