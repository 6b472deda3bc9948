"""The versions of the engines that were measured."""

from __future__ import annotations

from collections.abc import Iterable
from importlib.metadata import PackageNotFoundError, packages_distributions, version

from plait.tools.bench.engines import DISTRIBUTIONS


def versions(engines: Iterable[str]) -> dict[str, str]:
    return {name: _version(DISTRIBUTIONS.get(name, name)) for name in engines}


def _version(module: str) -> str:
    try:
        return version(module)
    except PackageNotFoundError:
        # A build such as onnxruntime-gpu installs the module under another name.
        return next(map(version, packages_distributions().get(module, ())), "unknown")
