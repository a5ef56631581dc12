"""What can be known before a run: its check, its memory plan, its audit, and `doctor`."""
