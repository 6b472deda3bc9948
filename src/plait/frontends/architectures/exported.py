"""Any other architecture, through transformers and `torch.export`."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from plait.frontends.torch.imported import Imported
from plait.support.errors import UnsupportedError


def import_through_export(
    path: Path, config: Mapping[str, Any], pins: Mapping[str, str], signature: str | None
) -> Imported:
    raise UnsupportedError(f"Plait lacks the architecture {config['model_type']!r}")
