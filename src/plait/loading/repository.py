"""Chooses the model among the files of a hub repository or a folder."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from pathlib import Path, PurePosixPath

from plait.frontends.architectures.config import read_config_at
from plait.frontends.architectures.families import is_native
from plait.frontends.weights.safetensors import CONFIG, USUAL_NAMES
from plait.support.errors import ModelError

DEFAULT_FILES = ("onnx/model.onnx", "model.onnx")
_PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".bin.index.json")


def model_file(repository: str, files: Sequence[str], named: str | None = None) -> str:
    """An exported graph if it is clear which, and otherwise the weights."""
    if found := next((f for f in ([named] if named else DEFAULT_FILES) if f in files), None):
        return found
    models = sorted(file for file in files if file.lower().endswith((".onnx", ".tflite", ".pt2")))
    # Reading a .pt2 file can run code, so it is taken only by name.
    inert = [file for file in models if not file.lower().endswith(".pt2")]
    preferred = [file for file in inert if file.lower().endswith(".onnx")] or inert
    weights = weights_file(files)
    if not named and (found := preferred[0] if len(preferred) == 1 else weights):
        return found
    if models := [*models, *filter(None, [weights])]:
        listing = "".join(f"\n  {repository}/{file}" for file in models)
        wanted = named or DEFAULT_FILES[0]
        raise ModelError(f"{repository} has no {wanted!r}; name one of its models:{listing}")
    if not named and (pickles := [file for file in files if file.endswith(_PICKLES)]):
        raise ModelError(
            f"{repository} has its weights only as a pickle, {pickles[0]!r}, and reading one can "
            "run code. If you trust it, load it with transformers and call save_pretrained, "
            "which writes safetensors"
        )
    lacking = repr(named) if named else "model.safetensors, and no .onnx, .tflite or .pt2 file"
    raise ModelError(f"{repository} has no {lacking}")


def weights_file(files: Sequence[str]) -> str | None:
    """Early releases of sentence-transformers gave the transformer a folder of its own."""
    folders = sorted({match[0] for file in files if (match := re.match(r"0_\w+/", file))})
    places = (folder + name for folder in ["", *folders] for name in USUAL_NAMES)
    return next((file for file in places if file in files), None)


def native_weights(files: Sequence[str], fetch: Callable[[str], Path]) -> str | None:
    """The weights, if Plait has their architecture. It then skips what an export cannot."""
    weights = weights_file(files)
    config = str(PurePosixPath(weights or CONFIG).with_name(CONFIG))
    return weights if weights and config in files and _is_native(fetch(config)) else None


def model_in(path: Path, prefers_weights: bool = False) -> Path:
    """The model's file, for a path that may be a folder."""
    if not path.is_dir():
        return path
    found = (each for pattern in ("*", "onnx/*", "0_*/*") for each in path.glob(pattern))
    files = [each.relative_to(path).as_posix() for each in found if each.name[0] != "."]
    native = native_weights(files, path.joinpath) if prefers_weights else None
    return path / (native or model_file(str(path), files))


def _is_native(config: Path) -> bool:
    try:
        return is_native(read_config_at(config))
    except ModelError:
        return False  # Loading the weights says what is wrong, and an export does not need it.
