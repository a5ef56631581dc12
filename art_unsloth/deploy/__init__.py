"""A trained model outside the trainer: its exports and its server."""
