"""Turns products of bytes, and of floats at a lower precision, into the ops that have kernels."""
