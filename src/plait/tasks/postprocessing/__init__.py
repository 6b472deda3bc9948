"""A model's outputs into embeddings or labels."""
