"""Asking another model: a judge at an endpoint or on this machine, or a classifier."""
