"""Image files into batches of pixels, as the model's preprocessor would make them."""
