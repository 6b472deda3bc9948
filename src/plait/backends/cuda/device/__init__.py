"""GPUs through PyTorch: their streams, their memory and their graphs."""
