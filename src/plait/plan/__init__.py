"""Decisions about where work runs and where its memory lies."""
