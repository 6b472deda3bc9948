"""Turns an image file into prepared bytes, with no copy that is much larger than the job needs."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import numpy as np
from PIL import Image, ImageOps
from PIL.TiffImagePlugin import BITSPERSAMPLE, PHOTOMETRIC_INTERPRETATION

from plait.data.images import resize
from plait.ir import Array
from plait.tasks.images.preprocessing import Preparation, Size

# Past so many pixels, an image is not converted or enlarged whole.
LARGE = 1 << 22
# As in libpng. Pillow's tables of rows and of filter weights grow with a side.
LONGEST_SIDE = 1_000_000
# Of a picture's long side to its short one. A panorama has less.
_THIN = 16
# How far the widest filter reaches when it enlarges, in the source's pixels.
_SUPPORT = 4
_GREY = ("1", "L", "LA")


class TooLarge(Exception):
    """Its message goes on from the image's name."""


def prepared_pixels(image: Image.Image, preparation: Preparation) -> int:
    """From the header alone, which is also enough to refuse an image."""
    shape = f"{image.width} × {image.height} pixels"
    if max(image.size) > LONGEST_SIDE:
        raise TooLarge(f"has {shape}, and a side may have at most {LONGEST_SIDE:,}")
    height, width = preparation.crop or _resized(image, preparation)
    is_enlarged = isinstance(preparation.resize, int) and _is_much_enlarged(image, (height, width))
    if is_enlarged and not preparation.crop and max(image.size) > _THIN * min(image.size):
        raise TooLarge(
            f"has {shape}, which would become {width:,} × {height:,}: "
            "pass `crop=`, or a `resize=` of both sides"
        )
    return height * width


def working_bytes(image: Image.Image, preparation: Preparation) -> int:
    """The decoded image, as much again for a turned or a resized copy, and the result."""
    depth = 1 if image.mode in ("1", "L", "P") else 4
    return 2 * depth * image.width * image.height + 8 * prepared_pixels(image, preparation)


def prepared(image: Image.Image, mode: str, preparation: Preparation) -> Array:
    """`[height, width, channels]`, for the `mode` L or RGB."""
    ImageOps.exif_transpose(image, in_place=True)
    # Pillow resamples each channel by itself, so grey may stay one channel until it is small.
    working_mode, convert = _conversion(image, mode)
    if image.mode == working_mode:
        fitted = _fitted(image, preparation)
    elif image.width * image.height <= LARGE:
        fitted = _fitted(convert(image), preparation)
    else:
        channels = (_channel(image, convert, name) for name in working_mode)
        fitted = Image.merge(
            working_mode, list(map(partial(_fitted, preparation=preparation), channels))
        )
    return np.atleast_3d(np.asarray(fitted if fitted.mode == mode else fitted.convert(mode)))


def _conversion(image: Image.Image, mode: str) -> tuple[str, Callable[[Image.Image], Image.Image]]:
    """A mode, and what brings the image or a part of it there."""
    # Pillow's own conversion clips deeper pixels at 255. It widens a PGM's 16 bits to 32.
    if image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM"):
        # It leaves a deep TIFF's numbers as stored: they may have 12 bits, or 0 for white.
        tags = getattr(image, "tag_v2", {})
        bits, is_inverted = (
            tags.get(BITSPERSAMPLE, [16])[0],
            tags.get(PHOTOMETRIC_INTERPRETATION) == 0,
        )
        return "L", partial(_eight_bits, bits=bits, is_inverted=is_inverted)
    if image.mode in ("I", "F"):
        raise ValueError("its pixels have 32 bits, and no known range")
    if image.mode == "P":
        # Straight to RGB, a palette with transparency warns.
        return mode, lambda part: part.convert("RGBA").convert(mode)
    working_mode = "L" if image.mode in _GREY else mode
    return working_mode, lambda part: part.convert(working_mode)


def _eight_bits(grey: Image.Image, bits: int, is_inverted: bool) -> Image.Image:
    pixels = (np.asarray(grey) >> (bits - 8)).astype(np.uint8)
    return Image.fromarray(~pixels if is_inverted else pixels)


def _channel(
    image: Image.Image, convert: Callable[[Image.Image], Image.Image], name: str
) -> Image.Image:
    """One channel of the converted image, made a band of rows at a time."""
    channel, rows = Image.new("L", image.size), max(LARGE // 4 // image.width, 1)
    for top in range(0, image.height, rows):
        band = image.crop((0, top, image.width, min(top + rows, image.height)))
        channel.paste(convert(band).getchannel(name), (0, top))
    return channel


def _resized(image: Image.Image, preparation: Preparation) -> Size:
    size, short = preparation.resize, min(image.size)
    if isinstance(size, int):
        return size * image.height // short, size * image.width // short
    return size or (image.height, image.width)


def _is_much_enlarged(image: Image.Image, size: Size) -> bool:
    return math.prod(size) > max(LARGE, 2 * image.width * image.height)


def _fitted(image: Image.Image, preparation: Preparation) -> Image.Image:
    height, width = size = _resized(image, preparation)
    resample = Image.Resampling[preparation.resample.name]
    kept_height, kept_width = preparation.crop or size
    top, left = (height - kept_height) // 2, (width - kept_width) // 2
    if preparation.crop and isinstance(preparation.resize, int) and _is_much_enlarged(image, size):
        # Only what the crop keeps is enlarged.
        x0, x1, box_left, box_right, columns = _source_span(left, kept_width, width, image.width)
        y0, y1, box_top, box_bottom, rows = _source_span(top, kept_height, height, image.height)
        box = box_left, box_top, box_right, box_bottom
        image = image.crop((x0, y0, x1, y1)).resize((columns, rows), resample, box)
        top, left, (width, height) = min(top, 0), min(left, 0), image.size
    if not preparation.crop and (width, height) == image.size:
        return image
    crop = (left, top, left + kept_width, top + kept_height) if preparation.crop else None
    return resize(image, (width, height), resample, crop)


def _source_span(
    start: int, kept: int, resized: int, source: int
) -> tuple[int, int, float, float, int]:
    """Along one axis: the source's pixels that a crop needs, its edges among them, and its size.

    Pillow takes the edges as float32, which is precise enough only near the origin.
    """
    start, end = max(start, 0), min(start + kept, resized)
    low, high = start * source / resized, end * source / resized
    first, last = max(math.floor(low) - _SUPPORT, 0), min(math.ceil(high) + _SUPPORT, source)
    return first, last, low - first, high - first, end - start
