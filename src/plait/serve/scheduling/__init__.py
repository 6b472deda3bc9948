"""Whose work runs next, in what batches, and whose is refused."""
