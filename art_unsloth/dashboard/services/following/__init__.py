"""A run's metrics as they arrive, from W&B or from its folder."""

from art_unsloth.dashboard.services.following.follower import Follower, follow

__all__ = ["Follower", "follow"]
