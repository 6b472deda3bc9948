"""Generating text: the KV cache's pages, the scheduler, sampling and chat templates."""
