"""Finds where Plait's values part from an oracle's, in terms of the model's own nodes."""
