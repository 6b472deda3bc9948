"""Readers of model files. Versions and format quirks end here."""
