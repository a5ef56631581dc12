"""The settings as a form, which the Start, Presets and Runs tabs share."""
