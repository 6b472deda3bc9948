"""Resizes images to the very pixels that Pillow gives, in vector code."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from PIL.Image import Image

Box = tuple[float, float, float, float]  # Left, top, right and bottom, which are rounded.

# Pillow resizes so many pixels in about the time that the kernels take to compile. Until it has,
# they are not worth it, so a program that reads a few images starts no later.
COMPILE_AFTER = 20_000_000
# The kernels read whole vectors, and their scratch grows with the width.
_SIDES = range(16, 1 << 14)

_pixels_seen = 0


def resize(
    image: Image, size: tuple[int, int], resample: int = 3, crop: Box | None = None
) -> Image:
    """`image.resize(size, resample).crop(crop)`, but faster. The default filter is bicubic."""
    from plait.data.image_filters import FILTERS

    global _pixels_seen
    image.load()  # Only then is the size of some formats final.
    box = crop or (0, 0, *size)
    left, top, right, bottom = map(round, box)
    columns = range(max(left, 0), min(right, size[0]))
    rows = range(max(top, 0), min(bottom, size[1]))
    fits = all(side in _SIDES for side in image.size)
    if fits and image.mode == "RGB" and resample in FILTERS and columns and rows:
        _pixels_seen += image.width * image.height
        if _pixels_seen > COMPILE_AFTER and size != image.size:
            from plait.data.image_passes import resized_part

            kept = resized_part(image, size, resample, columns, rows)
            x, y = columns.start, rows.start
            padded = left - x, top - y, right - x, bottom - y
            return kept if padded == (0, 0, *kept.size) else kept.crop(padded)
    whole = image if crop and size == image.size else image.resize(size, resample)
    return whole.crop(box) if crop else whole
