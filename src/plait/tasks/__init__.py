"""What surrounds a model's call: tokenising, images, postprocessing, and the batch job."""
