"""Samples to one batch."""
