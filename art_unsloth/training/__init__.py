"""Checking a job, training it, and measuring what it gained."""
