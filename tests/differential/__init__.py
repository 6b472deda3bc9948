"""Random models, each run on the CPU backend and compared with an oracle."""
