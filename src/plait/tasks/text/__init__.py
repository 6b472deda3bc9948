"""Text into batches of tokens, as the model's own libraries would make them."""
