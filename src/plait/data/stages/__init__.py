"""The stages, by family."""
