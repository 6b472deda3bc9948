"""Gives `plait.ort` the name `onnxruntime`, in this process and in those that it starts."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from importlib.metadata import Distribution, DistributionFinder
from pathlib import Path
from types import ModuleType

from plait.support import real_onnxruntime
from plait.support.real_onnxruntime import NAME

_PATH_ENTRY = str(Path(__file__).with_name(real_onnxruntime.STAND_IN_FOLDER))


def install(package: ModuleType) -> None:
    capi = f"{package.__name__}.capi"
    ours = {name: module for name, module in sys.modules.copy().items() if name.startswith(capi)}
    ours[package.__name__] = package
    real_onnxruntime.displace(
        {NAME + name.removeprefix(package.__name__): module for name, module in ours.items()}
    )
    # This finds the real package's tools. It comes first for those, such as onnxruntime-genai,
    # that look in `__path__[0]` for the shared library.
    package.__path__[:] = dict.fromkeys([*real_onnxruntime.folders(), *package.__path__])
    if not any(isinstance(finder, _Metadata) for finder in sys.meta_path):
        sys.meta_path.append(_Metadata(package.__version__))
    _pass_on_to_children()


def _pass_on_to_children() -> None:
    """`multiprocessing` and joblib hand on `sys.path`, and any other child has the environment."""
    if _PATH_ENTRY not in sys.path:
        # No earlier than it must be, since programs take the first entry for their own folder.
        rivals = (i for i, entry in enumerate(sys.path) if os.path.isdir(os.path.join(entry, NAME)))
        sys.path.insert(next(rivals, len(sys.path)), _PATH_ENTRY)
    inherited = os.environ.get("PYTHONPATH")
    entries = inherited.split(os.pathsep) if inherited else []
    if _PATH_ENTRY not in entries:
        os.environ["PYTHONPATH"] = os.pathsep.join([_PATH_ENTRY, *entries])


class _Metadata(DistributionFinder):
    """The last finder. Without the real distribution, libraries would refuse to run, or get it."""

    def __init__(self, version: str) -> None:
        self._distribution = _Distribution(version)

    def find_spec(self, *_: object) -> None:
        """It has no modules."""

    def find_distributions(
        self, context: DistributionFinder.Context | None = None
    ) -> Iterator[Distribution]:
        if context and context.name == NAME:
            yield self._distribution


class _Distribution(Distribution):
    def __init__(self, version: str) -> None:
        self._files = {"METADATA": f"Metadata-Version: 2.1\nName: {NAME}\nVersion: {version}\n"}

    def read_text(self, filename: str) -> str | None:
        return self._files.get(filename)

    def locate_file(self, path: str | os.PathLike[str]) -> Path:
        return Path(_PATH_ENTRY, path)
