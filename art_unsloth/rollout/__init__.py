"""From chat to tokens and back, and the episode loop."""
