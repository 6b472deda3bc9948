"""Backends: what runs a cluster of nodes."""
