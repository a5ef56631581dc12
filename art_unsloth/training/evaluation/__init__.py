"""Measuring whether a model got better."""
