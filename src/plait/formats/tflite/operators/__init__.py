"""The operators on floats and plain integers. Importing this package registers them."""

from plait.formats.tflite.operators import (  # noqa: F401
    activations,
    arithmetic,
    control,
    detection,
    generators,
    indexing,
    products,
    recurrent,
    reductions,
    resize,
    shapes,
    slices,
    spectra,
    windows,
)
