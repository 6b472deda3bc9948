"""Compares Plait with other engines, for `plait bench` and the benchmarks."""
