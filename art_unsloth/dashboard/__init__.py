"""The dashboard. `ui` holds the page, and `services` what the page calls."""
