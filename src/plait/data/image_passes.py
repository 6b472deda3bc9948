"""Takes an RGB image through the kernels' two passes, copying only a band of it at a time."""

from __future__ import annotations

import numpy as np
import PIL
from PIL import Image

from plait.backends.cpu.kernels.image_resize import FRACTION_BITS, Passes, compiled
from plait.backends.cpu.target import chosen_target
from plait.data.image_filters import taps
from plait.ir import Array

# In pixels. A band stays in the cache.
_BAND = 1 << 18
_PILLOW = tuple(map(int, PIL.__version__.split(".")[:2]))


def resized_part(
    image: Image.Image, size: tuple[int, int], resample: int, columns: range, rows: range
) -> Image.Image:
    across = taps(resample, image.width, size[0], columns, FRACTION_BITS)
    down = taps(resample, image.height, size[1], rows, FRACTION_BITS)
    both = _vertical_first if _starts_vertically(image, size) else _horizontal_first
    out = both(compiled(chosen_target()), image, across, down)
    kept = Image.frombytes(
        "RGB", (len(columns), len(rows)), out.data, "raw", "RGBX", out.strides[0]
    )
    kept.info = image.info.copy()
    return kept


def _starts_vertically(image: Image.Image, size: tuple[int, int]) -> bool:
    """Each pass rounds and clips, so the order must be that of the Pillow that is installed."""
    if _PILLOW >= (13, 0):
        return image.height - size[1] > max(2 * (image.width - size[0]), 0)
    return _PILLOW >= (12, 2) and image.height > max(100 * image.width, size[1])


def _horizontal_first(passes: Passes, image: Image.Image, across: Array, down: Array) -> Array:
    (first, end), step = _span(down), _band(passes, image.width)
    between = passes.room(end - first, len(across))
    for top in range(first, end, step):
        band = _words(image, 0, top, image.width, min(top + step, end))
        passes.horizontal(between[top - first :], band, across)
    out = passes.room(len(down), len(across))
    passes.vertical(out, between[: end - first], down, first)
    return out


def _vertical_first(passes: Passes, image: Image.Image, across: Array, down: Array) -> Array:
    (first, end), step = _span(across), _band(passes, image.height)
    between = passes.room(len(down), image.width)
    for left in range(first - first % passes.lanes, end, step):
        band = _words(image, left, 0, min(left + step, between.shape[1]), image.height)
        passes.vertical(between[:, left:], band, down, 0)
    out = passes.room(len(down), len(across))
    passes.horizontal(out, between[: len(down)], across)
    return out


def _span(table: Array) -> tuple[int, int]:
    """The source's pixels that these taps read."""
    return int(table[0, 0]), int(table[-1, 0] + table[-1, 1])


def _band(passes: Passes, length: int) -> int:
    return max(_BAND // length // passes.lanes, 1) * passes.lanes


def _words(image: Image.Image, left: int, top: int, right: int, bottom: int) -> Array:
    box = left, top, right, bottom
    band = image if box == (0, 0, *image.size) else image.crop(box)
    return np.frombuffer(band.tobytes("raw", "RGBX"), np.int32).reshape(bottom - top, -1)
