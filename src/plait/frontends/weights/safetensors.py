"""Reads a safetensors file, or the shards that an index lists."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from plait.frontends.common.external_data import data_file
from plait.ir import Array
from plait.support.errors import ModelError, UnsupportedError
from plait.support.files import leaves_folder

CONFIG = "config.json"
_INDEX = ".safetensors.index.json"
# As transformers names them.
USUAL_NAMES = ("model.safetensors", f"model{_INDEX}")
_FLOATS = ("F32", "F16", "BF16")
_POINTER = b"version https://git-lfs"


def is_safetensors(source: object) -> bool:
    return isinstance(source, Path) and source.name.lower().endswith((".safetensors", _INDEX))


def shard_names(path: Path) -> list[str]:
    """The files that an index lists. A file of weights lists none."""
    return sorted(set(_weight_map(path).values()))


class Checkpoint(Mapping[str, Array]):
    """Opening it checks every file's header against its size. Tensors are read when asked for."""

    def __init__(self, path: Path) -> None:
        listed = _weight_map(path)
        paths = {name: data_file(path.parent, name) for name in sorted(set(listed.values()))}
        if missing := [name for name, shard in paths.items() if not shard.exists()]:
            raise ModelError(
                f"{str(path)!r} lists the shard {missing[0]!r}, which is missing: download it again"
            )
        files = {name: _opened(path.parent / name) for name in paths or [path.name]}
        self._files = {tensor: file for file in files.values() for tensor in file.keys()}  # noqa: SIM118
        for tensor, shard in listed.items():
            if self._files.get(tensor) is not files[shard]:
                raise ModelError(f"the shard {shard!r} does not match the index, as to {tensor!r}")

    def __getitem__(self, name: str) -> Array:
        file = self._files[name]
        if (dtype := file.get_slice(name).get_dtype()) not in _FLOATS:
            raise UnsupportedError(
                f"the tensor {name!r} is {dtype}, and Plait reads weights of {', '.join(_FLOATS)}"
            )
        tensor: Array = file.get_tensor(name)
        return tensor

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)


def _opened(path: Path) -> Any:
    import ml_dtypes  # noqa: F401  It gives NumPy the bfloat16 that the library asks for by name.
    from safetensors import SafetensorError, safe_open

    try:
        # The library reports any file that it cannot open as missing.
        with path.open("rb") as file:
            size, is_pointer = path.stat().st_size, file.read(len(_POINTER)) == _POINTER
        if is_pointer:
            raise ModelError(
                f"{str(path)!r} is a Git LFS pointer, not the weights: run `git lfs pull` there"
            )
        return safe_open(path, "numpy")
    except OSError as error:
        raise ModelError(f"cannot read {str(path)!r}: {error.strerror or error}") from None
    except SafetensorError as error:
        # The hub's client would otherwise give the same file from its cache.
        how = ", with `hf download --force-download`" * ("snapshots" in path.parts)
        raise ModelError(
            f"{str(path)!r} is damaged or truncated, at {size:,} bytes ({error}): "
            f"download it again{how}"
        ) from None


def _weight_map(path: Path) -> dict[str, str]:
    if not path.name.lower().endswith(_INDEX):
        return {}
    try:
        index = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot read the index {str(path)!r}: {error}") from None
    listed = index.get("weight_map") if isinstance(index, dict) else None
    if not (listed and isinstance(listed, dict) and set(map(type, listed.values())) == {str}):
        raise ModelError(f"the index {str(path)!r} has no weight_map from tensors to files")
    for name in set(listed.values()):
        if not name.isprintable() or leaves_folder(name):
            raise ModelError(f"the index {str(path)!r} lists {name!r}, which is not in its folder")
    return listed
