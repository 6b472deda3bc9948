"""Runs a batch of any size as shards."""
