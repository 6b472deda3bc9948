"""Which files a model names as its external data, and which it may read."""

from __future__ import annotations

import mmap
import os
from pathlib import Path

from plait.support.errors import ModelError

# How protobuf spells the key that every tensor with external data has.
_LOCATION_KEY = b"\x0a\x08location"


def onnx_locations(path: Path) -> list[str]:
    """The files of an ONNX model's external data, relative to its folder."""
    # A search for the key spares a model that holds its own weights a second parse.
    if not path.stat().st_size:
        return []
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        if content.find(_LOCATION_KEY) < 0:
            return []

    from plait.frontends.onnx import files

    tensors = files.tensors_in(files.read_model(path))
    return sorted({files.external_location(t) for t in tensors if t.data_location == t.EXTERNAL})


def data_file(folder: Path, location: str) -> Path:
    """The file that `location` names in a model's `folder`, without links. It may not exist."""
    home, path = Path(os.path.realpath(folder)), Path(os.path.realpath(folder / location))
    label = repr(str(folder / location))
    if not any(path.is_relative_to(each) for each in (home, *_hub_stores(home))):
        raise ModelError(
            f"the model's data {label} leads to {str(path)!r}, outside the model's folder: "
            "put the file itself there, or a hard link to it"
        )
    # Reading a pipe or a device might never end.
    if os.path.exists(path) and not path.is_file():
        raise ModelError(f"cannot read the model's data {label}: it is not a regular file")
    return path


def _hub_stores(folder: Path) -> list[Path]:
    """In the hub's cache, files are links to the blobs of their repository, or of the cache."""
    stores = []
    for repository in (each.parent for each in folder.parents if each.name == "snapshots"):
        stores.append(repository / "blobs")
        if repository.name.startswith("models--"):
            stores.append(repository.parent / "blobs")
    return stores
