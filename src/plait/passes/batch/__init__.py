"""Finds a model's batch axes, and proves that its rows are independent."""
