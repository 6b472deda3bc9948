"""The one way in which Plait imports ONNX Runtime, whose name `plait.ort.install` may take."""

from __future__ import annotations

import os
from types import ModuleType

from plait.support.stand_ins import RealPackage

# Its subpackages that are plain Python, and work on either package. A second copy of one would
# have enumerations unequal to the first's.
TOOLS = frozenset({"backend", "datasets", "quantization", "tools", "transformers"})
PACKAGE = RealPackage("onnxruntime", TOOLS.__contains__)


def load() -> ModuleType:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # Read as it is imported.
    return PACKAGE.load()


def is_installed() -> bool:
    return PACKAGE.is_installed()
