"""The operators on floats and plain integers. Importing this package registers them."""

from plait.frontends.tflite.operators import (
    activations,  # noqa: F401
    arithmetic,  # noqa: F401
    control,  # noqa: F401
    detection,  # noqa: F401
    generators,  # noqa: F401
    indexing,  # noqa: F401
    products,  # noqa: F401
    recurrent,  # noqa: F401
    reductions,  # noqa: F401
    resize,  # noqa: F401
    shapes,  # noqa: F401
    slices,  # noqa: F401
    spectra,  # noqa: F401
    windows,  # noqa: F401
)
