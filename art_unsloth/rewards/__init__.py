"""Scoring rollouts. Nothing here knows tokens or TRL."""
