"""Random models, each run on the CPU backend and on the unoptimised reference."""
