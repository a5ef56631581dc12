"""What the dashboard does, with no widgets: editing presets, trying rewards, following runs."""
