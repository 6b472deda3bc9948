"""The lowerings of quantised operators. Importing this package registers them."""

from plait.formats.tflite.quantised import (  # noqa: F401
    activations,
    arithmetic,
    conversions,
    hybrid,
    pools,
    products,
    recurrent,
    reductions,
    resize,
)
