"""Reads a model's inputs from `.npy` and `.npz` files, never through pickle."""

from __future__ import annotations

import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from tokenize import TokenError

import numpy as np

from plait.cli.specs import require_tensors
from plait.errors import InputError
from plait.ir import Array
from plait.runtime.inputs import TensorSpec, as_input

SUFFIXES = (".npy", ".npz")

Arrays = Array | dict[str, Array]


def read_arrays(path: Path) -> Arrays:
    label = repr(str(path))
    try:
        with path.open("rb") as file:
            # NumPy takes any other content for a pickle, and advises to allow it.
            if not file.read(6).startswith((np.lib.format.MAGIC_PREFIX, b"PK")):
                raise InputError(f"{label} is not a .npy or .npz file, or is empty")
            file.seek(0)
            loaded = np.load(file, allow_pickle=False)
            return loaded if isinstance(loaded, np.ndarray) else dict(loaded)
    except OSError as error:
        raise InputError(f"cannot read {label}: {error.strerror or error}") from None
    except (ValueError, EOFError, TokenError, zipfile.BadZipFile, zlib.error) as error:
        if "allow_pickle" in str(error):
            raise InputError(f"{label} holds Python objects: save arrays of numbers") from None
        raise InputError(f"{label} is truncated or damaged: {error}") from None


def as_feeds(arrays: Arrays, specs: Sequence[TensorSpec]) -> dict[str, Array]:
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
    given = [spec for spec in specs if spec.name in arrays]
    require_tensors(given, "input")
    return {spec.name: as_input(spec, arrays[spec.name]) for spec in given}
