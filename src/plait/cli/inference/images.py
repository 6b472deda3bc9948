"""Images as a job: decoded and resized in parallel, and batched in their own order."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from functools import partial
from itertools import groupby, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from plait.cli.inference.labels import Ranking
from plait.cli.inference.pixels import Bytes
from plait.cli.inference.pooling import Finish
from plait.cli.inference.preparation import Preparation, load_preparation
from plait.cli.inference.rows import Example, Row
from plait.cli.inference.step import Feeds, Step
from plait.cli.source import ModelFiles
from plait.cli.specs import RankedSpec, ranked
from plait.errors import InputError
from plait.ir import Array
from plait.ir.elements import kind
from plait.model import Model
from plait.runtime.inputs import format_shape
from plait.tables import printable

if TYPE_CHECKING:
    from PIL.Image import Image

    from plait.data import Dataset

BATCH_ROWS = 16
# For decoded images that wait for the model.
BUFFER_BYTES = 64 << 20


class ImageInput:
    """The input of a model that reads images. It pickles, and takes bytes, which travel light."""

    def __init__(self, spec: RankedSpec, preparation: Preparation) -> None:
        self._spec, self._preparation, self._bytes = spec, preparation, Bytes.of(spec)
        rows, *sizes = spec.shape
        self._is_planar = _is_planar(spec)
        self.rows = rows if isinstance(rows, int) else None
        self.channels = 1 if sizes[0 if self._is_planar else 2] == 1 else 3
        if {len(preparation.mean), len(preparation.std)} - {1, self.channels}:
            raise InputError(
                f"--mean and --std take one number, or {self.channels} for this model's channels; "
                f"found {preparation.mean} and {preparation.std}"
            )
        if self._bytes:
            self._bytes.check(preparation)

    def feeds(self, batch: Sequence[Array]) -> Feeds:
        # A fixed batch is filled with repeats, whose results the caller drops.
        pixels = np.stack([*batch, *[batch[-1]] * ((self.rows or 0) - len(batch))])
        preparation = self._preparation
        values = pixels.transpose(0, 3, 1, 2).astype(np.float32, order="C")
        values *= preparation.rescale
        values -= np.array(preparation.mean, np.float32)[:, None, None]
        values /= np.array(preparation.std, np.float32)[:, None, None]
        values = values if self._is_planar else values.transpose(0, 2, 3, 1)
        values = self._bytes.quantised(values) if self._bytes else values
        return {self._spec.name: np.ascontiguousarray(values, self._spec.dtype)}, None


class ImageJob:
    def __init__(
        self, model: Model, preparation: Preparation, finish: Finish, ranking: Ranking | None
    ) -> None:
        self._preparation = preparation
        self._input = ImageInput(_image_spec(model), preparation)
        outputs = [ranked(spec, "output") for spec in model.outputs]
        patches = finish.presumed_token_axes(outputs)
        treatments = finish.treatments(outputs, patches)
        advice = "check --resize and --crop"
        self.step = Step(self._input.feeds, outputs, patches, treatments, ranking, "image", advice)

    def settings(self) -> dict[str, Any]:
        return {f"--{name}": value for name, value in asdict(self._preparation).items()}

    def batches(self, rows: Iterator[Row]) -> Dataset:
        from plait.data import from_generator

        decoded = from_generator(lambda: rows).map(self._decoded)
        bounded = decoded.with_options(ram_budget=BUFFER_BYTES)
        return from_generator(partial(self._grouped, bounded)).prefetch(2)

    def _decoded(self, row: Row) -> Example:
        from PIL import Image

        try:
            with Image.open(row.path) as image:
                upright = _upright(image, "L" if self._input.channels == 1 else "RGB")
                return row, np.atleast_3d(np.asarray(_fitted(upright, self._preparation)))
        # Pillow's decoders raise errors of many types at a damaged file.
        except Exception as error:
            return row.failed(f"cannot be read as an image: {error}"), None

    def _grouped(self, examples: Iterable[Example]) -> Iterator[list[Example]]:
        """Neighbours of one size. Failed rows have none, and so are grouped apart."""
        for _, alike in groupby(examples, lambda example: np.shape(example[1])):
            while batch := list(islice(alike, self._input.rows or BATCH_ROWS)):
                yield batch


def preparation_for(
    model: Model, files: ModelFiles, named: Path | None, overrides: dict[str, Any]
) -> Preparation:
    """Where nothing says otherwise, a model that takes bytes gets raw pixels, at its own size."""
    spec = _image_spec(model)
    if not (taken := Bytes.of(spec)):
        return load_preparation(files, named, overrides)
    height, width = spec.shape[2:] if _is_planar(spec) else spec.shape[1:3]
    size = (height, width) if isinstance(height, int) and isinstance(width, int) else None
    return load_preparation(files, named, overrides, taken.raw_pixels(size), needs_scaling=True)


def _image_spec(model: Model) -> RankedSpec:
    match specs := [ranked(spec, "input") for spec in model.inputs]:
        case [spec] if len(spec.shape) == 4 and (kind(spec.dtype) == "f" or Bytes.of(spec)):
            return spec
    found = ", ".join(f"{printable(s.name)} {s.dtype} {format_shape(s.shape)}" for s in specs)
    raise InputError(
        "images need a model that takes only floats or bytes of shape [batch, channels, height, "
        f"width], or with the channels last; this one takes {found or 'nothing'}"
    )


def _is_planar(spec: RankedSpec) -> bool:
    return spec.shape[1] in (1, 3) or spec.shape[3] not in (1, 3)


def _upright(image: Image, mode: str) -> Image:
    from PIL import ImageOps

    ImageOps.exif_transpose(image, in_place=True)
    # Pillow's own conversion clips deeper pixels at 255. It widens a PGM's 16 bits to 32.
    if image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM"):
        image = _eight_bits(image)
    elif image.mode in ("I", "F"):
        raise ValueError("its pixels have 32 bits, and no known range")
    elif image.mode == "P":
        image = image.convert("RGBA")  # Straight to RGB, a palette with transparency warns.
    return image.convert(mode)


def _eight_bits(grey: Image) -> Image:
    """Pillow leaves a deep TIFF's numbers as stored: they may have 12 bits, or 0 for white."""
    from PIL.Image import fromarray
    from PIL.TiffImagePlugin import BITSPERSAMPLE, PHOTOMETRIC_INTERPRETATION

    tags = getattr(grey, "tag_v2", {})
    pixels = (np.asarray(grey) >> (tags.get(BITSPERSAMPLE, [16])[0] - 8)).astype(np.uint8)
    return fromarray(~pixels if tags.get(PHOTOMETRIC_INTERPRETATION) == 0 else pixels)


def _fitted(image: Image, preparation: Preparation) -> Image:
    from PIL.Image import Resampling

    if size := preparation.resize:
        if isinstance(size, int):
            short = min(image.size)
            size = size * image.height // short, size * image.width // short
        image = image.resize(size[::-1], Resampling[preparation.resample.name])
    if preparation.crop:
        height, width = preparation.crop
        top, left = (image.height - height) // 2, (image.width - width) // 2
        image = image.crop((left, top, left + width, top + height))
    return image
