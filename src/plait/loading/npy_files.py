"""Reads a model's inputs from `.npy` and `.npz` files, whole or in parts, never through pickle."""

from __future__ import annotations

import math
import os
import shutil
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryFile
from tokenize import TokenError
from typing import IO, TypeVar

import numpy as np

from plait.ir import Array
from plait.loading.tensor_specs import require_tensors
from plait.runtime.inputs import TensorSpec, as_input
from plait.support.errors import InputError, reporting_memory
from plait.support.limits import require_memory

SUFFIXES = (".npy", ".npz")

T = TypeVar("T")
Arrays = Array | dict[str, Array]

# An archive hands over a copy of what is read.
_READ_BYTES = 4 << 20


class StoredArray:
    """An array of which only the header has been read."""

    def __init__(self, path: Path, file: IO[bytes], size: int, files: ExitStack) -> None:
        self._path, self._file, self._files = path, file, files
        npy = np.lib.format
        is_first = npy.read_magic(file) == (1, 0)
        header = (npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0)(file)
        self.shape, self._is_fortran, self.dtype = header
        self._start = file.tell()
        if self.dtype.hasobject:
            raise InputError(f"{str(path)!r} holds Python objects: save arrays of numbers")
        if min(self.shape, default=0) < 0 or self._start + self.nbytes > size:
            raise EOFError(f"it is too short for an array of the shape {list(self.shape)}")

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def read(self) -> Array:
        data = np.empty(self.nbytes, np.uint8)
        with _reading(self._path):
            self._fill(data, 0)
        return self._viewed(data, self.shape)

    def read_rows(self, axis: int, rows: range, scratch: Path) -> Array:
        """An archive's member is unpacked into `scratch` if these are not one run of its bytes."""
        outer, inner = math.prod(self.shape[:axis]), math.prod(self.shape[axis + 1 :])
        if self._is_fortran:
            outer, inner = inner, outer
        row_bytes = inner * self.dtype.itemsize
        data = np.empty((outer, len(rows) * row_bytes), np.uint8)
        with _reading(self._path):
            if outer > 1 and isinstance(self._file, zipfile.ZipExtFile):
                unpacked = TemporaryFile(dir=scratch)  # noqa: SIM115
                self._files.enter_context(unpacked)
                shutil.copyfileobj(self._file, unpacked)
                self._file, self._start = unpacked, 0
            for number, run in enumerate(data):
                self._fill(run, (number * self.shape[axis] + rows.start) * row_bytes)
        return self._viewed(data, (*self.shape[:axis], len(rows), *self.shape[axis + 1 :]))

    def _fill(self, data: Array, offset: int) -> None:
        if self._file.tell() != self._start + offset:
            self._file.seek(self._start + offset)
        view = data.data
        while view:
            if not (piece := self._file.read(min(len(view), _READ_BYTES))):
                raise EOFError("it ends early")
            view[: len(piece)] = piece
            view = view[len(piece) :]

    def _viewed(self, data: Array, shape: tuple[int, ...]) -> Array:
        return np.ndarray(shape, self.dtype, data, order="F" if self._is_fortran else "C")


@contextmanager
def open_arrays(path: Path) -> Iterator[StoredArray | dict[str, StoredArray]]:
    with ExitStack() as files:
        with _reading(path):
            stored = _stored(path, files)
        yield stored


def read_arrays(path: Path) -> Arrays:
    with open_arrays(path) as stored, reporting_memory():
        arrays = stored.values() if isinstance(stored, dict) else [stored]
        require_memory(sum(array.nbytes for array in arrays), f"the arrays in {str(path)!r}")
        if isinstance(stored, dict):
            return {name: array.read() for name, array in stored.items()}
        return stored.read()


def as_feeds(arrays: Arrays, specs: Sequence[TensorSpec]) -> dict[str, Array]:
    named = by_input(arrays, specs)
    return {spec.name: as_input(spec, named[spec.name]) for spec in specs if spec.name in named}


def by_input(arrays: T | dict[str, T], specs: Sequence[TensorSpec]) -> dict[str, T]:
    """Optional inputs may be left out."""
    required = [spec for spec in specs if not spec.optional]
    require_tensors(required, "input")
    names, needed = [spec.name for spec in specs], [spec.name for spec in required]
    # `np.savez(path, x)` makes up this name.
    if isinstance(arrays, dict) and list(arrays) == ["arr_0"] and "arr_0" not in names:
        arrays = arrays["arr_0"]
    if not isinstance(arrays, dict):
        if len(needed or names) != 1:
            raise InputError(f"found one unnamed array; save {names} by name in a .npz file")
        arrays = {(needed or names)[0]: arrays}
    if not set(needed) <= set(arrays) <= set(names):
        raise InputError(f"found the arrays {list(arrays)}; the model takes {names}")
    require_tensors([spec for spec in specs if spec.name in arrays], "input")
    return arrays


def _stored(path: Path, files: ExitStack) -> StoredArray | dict[str, StoredArray]:
    file = files.enter_context(path.open("rb"))
    magic = file.read(6)
    file.seek(0)
    if magic == np.lib.format.MAGIC_PREFIX:
        return StoredArray(path, file, os.fstat(file.fileno()).st_size, files)
    if not magic.startswith(b"PK"):
        raise InputError(f"{str(path)!r} is not a .npy or .npz file, or is empty")
    archive = files.enter_context(zipfile.ZipFile(file))
    return {
        member.filename.removesuffix(".npy"): StoredArray(
            path, files.enter_context(archive.open(member)), member.file_size, files
        )
        for member in archive.infolist()
    }


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot read {str(path)!r}: {error.strerror or error}") from None
    except (ValueError, EOFError, TokenError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{str(path)!r} is truncated or damaged: {error}") from None
