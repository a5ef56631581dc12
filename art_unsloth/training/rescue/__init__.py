"""Rescuing a run that would learn nothing, with whatever its data allows."""
