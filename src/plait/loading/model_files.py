"""Finds a model and its side files, such as its tokenizer, on disk or on the hub."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any, Protocol

from plait.frontends import is_address
from plait.loading import hub
from plait.loading.model_source import ModelSource
from plait.loading.repository import model_in
from plait.support.errors import ModelError
from plait.support.options import Options


@dataclass(frozen=True)
class LocalModel:
    path: Path

    def side_file(self, name: str) -> Path | None:
        """Beside the model, or above a folder that is its own. Any higher, it may be another's."""
        # Links stay unresolved: in a hub cache, side files lie beside the link.
        folder = Path(os.path.abspath(self.path)).parent
        folders = [folder, folder.parent] if folder.name.lower() == "onnx" else [folder]
        # Early releases of sentence-transformers gave the transformer a folder like any module's.
        if re.fullmatch(r"0_\w+", folders[-1].name):
            folders += [f for f in [folders[-1].parent] if os.path.isfile(f / "modules.json")]
        return next((path for f in folders if os.path.isfile(path := f / name)), None)


ModelFiles = LocalModel | hub.HubModel


class Place(Protocol):
    def side_file(self, name: str) -> Path | None: ...


@dataclass(frozen=True)
class Subfolder:
    """A folder among a model's side files."""

    model: ModelFiles
    name: str

    def side_file(self, name: str) -> Path | None:
        return self.model.side_file(str(PurePosixPath(self.name, name)))


def locate(source: str | os.PathLike[str], prefers_weights: bool = False) -> ModelFiles:
    """With `prefers_weights`, safetensors of an architecture that Plait has go before exports."""
    if is_address(source):
        return hub.open_model(str(source), prefers_weights)
    return LocalModel(model_in(source, prefers_weights))


def origin_of(files: ModelFiles, options: Options) -> ModelSource:
    """It keeps a hub address, from which another machine can fetch the same file."""
    origin = ModelSource.of(files.path, options)
    return replace(origin, address=files.address) if isinstance(files, hub.HubModel) else origin


def find_file(places: Iterable[Place], name: str) -> Path | None:
    return next(filter(None, (place.side_file(name) for place in places)), None)


def find_config(places: Iterable[Place], name: str) -> dict[str, Any]:
    """The first side file of this name, or no settings if there is none."""
    path = find_file(places, name)
    return read_config(path) if path else {}


def read_config(path: Path) -> dict[str, Any]:
    config = read_json(path)
    if not isinstance(config, dict):
        raise ModelError(f"the configuration {str(path)!r} is not a JSON object")
    return config


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot read the configuration {str(path)!r}: {error}") from None


@contextmanager
def interpreting(source: str) -> Iterator[None]:
    """For settings whose types are not checked one by one."""
    try:
        yield
    except KeyError as error:
        raise ModelError(f"{source} lacks {error}") from None
    except (AttributeError, IndexError, TypeError, ValueError) as error:
        raise ModelError(f"{source} has a malformed setting: {error}") from None


def check_choices(config: Mapping[str, Any], keys: Iterable[str], *choices: object) -> None:
    """A misspelt value, such as "false" in quotes, must not pass for another. Null is none."""
    for key in keys:
        if config.get(key) not in (None, *choices):
            expected = " or ".join(map(json.dumps, choices))
            raise ValueError(f"{key} is {json.dumps(config[key])}, and must be {expected}")
