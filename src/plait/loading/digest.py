"""What identifies a model: a hash of its content, and of the files of data that it names."""

from __future__ import annotations

import mmap
from pathlib import Path
from typing import NamedTuple

import xxhash

from plait.frontends.common.external_data import data_file
from plait.frontends.formats import format_of
from plait.support.cache_folder import Folder, hash_of, key_of
from plait.support.permissions import is_public

# How protobuf spells the key that every tensor with external data has.
_LOCATION_KEY = b"\x0a\x08location"


class Identity(NamedTuple):
    digest: str = ""  # Empty if there is none. Folders for `--resume` hold it, so it cannot change.
    locations: tuple[str, ...] = ()  # Of its external data.


def identify(source: Path | bytes, cache_dir: Path | None) -> Identity:
    """Raises `OSError`. The cache remembers a model's files, which only slow onnx can find."""
    if isinstance(source, bytes):
        return Identity(xxhash.xxh3_128_hexdigest(source))
    own = _file_digest(source)
    folder = Folder(cache_dir, is_public(source)) if cache_dir else None
    locations = folder.read_json("locations", own) if folder else None
    if locations is None:
        locations = data_locations(source)
        if folder:
            folder.write_json("locations", own, locations)
    data = [_file_digest(data_file(source.parent, each)) for each in locations]
    return Identity(key_of(own, data) if data else own, tuple(locations))


def data_locations(path: Path) -> list[str]:
    """The files of a model's external data, relative to its folder."""
    # A search for the key spares a model that holds its own weights a second parse.
    if not path.stat().st_size or not format_of(path).has_external_data:
        return []
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        if content.find(_LOCATION_KEY) < 0:
            return []

    from plait.frontends.onnx import files

    tensors = files.tensors_in(files.read_model(path))
    return sorted({files.external_location(t) for t in tensors if t.data_location == t.EXTERNAL})


def _file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hash_of(file).hex()
