"""The lowerings of quantised operators. Importing this package registers them."""

from plait.frontends.tflite.quantised import (
    activations,  # noqa: F401
    arithmetic,  # noqa: F401
    conversions,  # noqa: F401
    hybrid,  # noqa: F401
    pools,  # noqa: F401
    products,  # noqa: F401
    recurrent,  # noqa: F401
    reductions,  # noqa: F401
    resize,  # noqa: F401
)
