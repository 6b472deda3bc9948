"""Images as a job: decoded and resized in parallel, and batched in their own order."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict
from functools import partial
from itertools import groupby, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from plait.ir import Array
from plait.ir.elements import kind
from plait.loading.model_files import ModelFiles
from plait.loading.tensor_specs import RankedSpec, ranked
from plait.model import Model
from plait.runtime.inputs import format_shape
from plait.support.errors import InputError
from plait.support.limits import require_memory
from plait.support.text_tables import printable
from plait.tasks.batch_runner import BATCH_BYTES, BatchRunner, Feeds, Readout
from plait.tasks.images.preprocessing import Preparation, load_preparation
from plait.tasks.images.quantized_input import QuantizedInput
from plait.tasks.memory_footprint import interface_of, output_bytes
from plait.tasks.postprocessing.outputs import Postprocessing
from plait.tasks.rows import Example, Row

if TYPE_CHECKING:
    from PIL.Image import Image

    from plait.data import Dataset

BATCH_ROWS = 16
# For decoded images that wait for the model.
BUFFER_BYTES = 64 << 20
# An image is decoded alone, in its turn, if that takes more bytes or leaves more pixels than these.
PARALLEL_BYTES, PARALLEL_PIXELS = 200 << 20, 1 << 21


class ImageInput:
    """The input of a model that reads images. It pickles, and takes bytes, which travel light."""

    def __init__(self, spec: RankedSpec, preparation: Preparation) -> None:
        self._spec, self._preparation, self._bytes = spec, preparation, QuantizedInput.of(spec)
        rows, *sizes = spec.shape
        self._is_planar = _is_planar(spec)
        self.rows = rows if isinstance(rows, int) else None
        self.channels = 1 if sizes[0 if self._is_planar else 2] == 1 else 3
        if {len(preparation.mean), len(preparation.std)} - {1, self.channels}:
            raise InputError(
                f"`mean=` and `std=` take one number, or {self.channels} for this model's "
                f"channels; found {preparation.mean} and {preparation.std}"
            )
        if self._bytes:
            self._bytes.check(preparation)

    def shape(self, height: int, width: int) -> tuple[int, ...]:
        channels = self.channels
        return (1, channels, height, width) if self._is_planar else (1, height, width, channels)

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
        self,
        model: Model,
        preparation: Preparation,
        finish: Postprocessing,
        readout: Readout | None,
        opener: Callable[[Row], Image] | None = None,
    ) -> None:
        """Without an `opener`, a row's image is the file at its path."""
        self._opener = opener
        self._preparation, self._interface = preparation, interface_of(model)
        self._input = ImageInput(_image_spec(model), preparation)
        outputs = [ranked(spec, "output") for spec in model.outputs]
        patches = finish.presumed_token_axes(outputs)
        treatments = finish.treatments(outputs, patches)
        advice = "check `resize=` and `crop=`"
        self.step = BatchRunner(
            self._input.feeds, outputs, patches, treatments, readout, "image", advice
        )

    def settings(self) -> dict[str, Any]:
        return {f"--{name}": value for name, value in asdict(self._preparation).items()}

    def batches(self, rows: Iterator[Row]) -> Dataset:
        from plait.data import from_generator

        decoded = from_generator(lambda: rows).map(self._decoded)
        bounded = decoded.with_options(ram_budget=BUFFER_BYTES)
        return from_generator(partial(self._grouped, bounded)).prefetch(2)

    def _decoded(self, row: Row, is_alone: bool = False) -> Example:
        """A large image gets no pixels yet, unless it is decoded alone."""
        from PIL import Image

        from plait.tasks.images import decoding

        preparation, channels = self._preparation, self._input.channels
        try:
            with self._opener(row) if self._opener else Image.open(row.path) as image:
                pixels = decoding.prepared_pixels(image, preparation)
                size = decoding.working_bytes(image, preparation)
                if not is_alone and (size > PARALLEL_BYTES or pixels > PARALLEL_PIXELS):
                    return row, None
                require_memory(
                    size + 4 * channels * pixels, f"{image.width} × {image.height} pixels"
                )
                return row, decoding.prepared(image, "L" if channels == 1 else "RGB", preparation)
        except decoding.TooLarge as error:
            return row.failed(str(error)), None
        except (MemoryError, Image.DecompressionBombError) as error:
            return row.failed(f"is too large: {error}"), None
        # Pillow's decoders raise errors of many types at a damaged file.
        except Exception as error:
            return row.failed(f"cannot be read as an image: {error}"), None

    def _grouped(self, examples: Iterable[Example]) -> Iterator[list[Example]]:
        """Neighbours of one size. Failed rows have none, and so are grouped apart."""
        complete = (
            self._decoded(row, is_alone=True) if pixels is None and not row.error else (row, pixels)
            for row, pixels in examples
        )
        for shape, alike in groupby(complete, lambda example: np.shape(example[1])):
            rows = self._input.rows or self._most_rows(shape)
            while batch := list(islice(alike, rows)):
                yield batch

    def _most_rows(self, shape: tuple[int, ...]) -> int:
        if not shape:
            return BATCH_ROWS
        outputs = output_bytes(self._interface, (self._input.shape(*shape[:2]),))
        return min(max(BATCH_BYTES // (4 * math.prod(shape) + outputs), 1), BATCH_ROWS)


def preparation_for(
    model: Model, files: ModelFiles, named: Path | None, overrides: dict[str, Any]
) -> Preparation:
    """Where nothing says otherwise, a model that takes bytes gets raw pixels, at its own size."""
    spec = _image_spec(model)
    if not (taken := QuantizedInput.of(spec)):
        return load_preparation(files, named, overrides)
    height, width = spec.shape[2:] if _is_planar(spec) else spec.shape[1:3]
    size = (height, width) if isinstance(height, int) and isinstance(width, int) else None
    return load_preparation(files, named, overrides, taken.raw_pixels(size), needs_scaling=True)


def _image_spec(model: Model) -> RankedSpec:
    specs = [ranked(spec, "input") for spec in model.inputs]
    match specs:
        case [s] if len(s.shape) == 4 and (kind(s.dtype) == "f" or QuantizedInput.of(s)):
            return s
    found = ", ".join(f"{printable(s.name)} {s.dtype} {format_shape(s.shape)}" for s in specs)
    raise InputError(
        "images need a model that takes only floats or bytes of shape [batch, channels, height, "
        f"width], or with the channels last; this one takes {found or 'nothing'}"
    )


def _is_planar(spec: RankedSpec) -> bool:
    return spec.shape[1] in (1, 3) or spec.shape[3] not in (1, 3)
