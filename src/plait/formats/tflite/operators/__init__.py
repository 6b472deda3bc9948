"""The operators on floats and plain integers. Importing this package registers them."""

from plait.formats.tflite.operators import arithmetic, products, shapes, windows  # noqa: F401
