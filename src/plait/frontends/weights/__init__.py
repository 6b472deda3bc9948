"""Files that hold weights alone, whose graph comes from `architectures`."""
