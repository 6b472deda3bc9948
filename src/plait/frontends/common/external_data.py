"""Which files a model may read its external data from."""

from __future__ import annotations

import os
from pathlib import Path

from plait.support.errors import ModelError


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
