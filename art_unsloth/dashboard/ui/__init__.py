"""The dashboard: widgets in, one call below, widgets out."""
