"""The cache folder. Whatever goes wrong there is only a miss."""

from __future__ import annotations

import json
import logging
import os
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

import xxhash

logger = logging.getLogger(__name__)


def key_of(*facts: object) -> str:
    return xxhash.xxh3_128_hexdigest(ascii(facts).encode())


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        logger.debug("cache miss: %s", error)
        return None


def write_json(path: Path, content: object) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with NamedTemporaryFile("w", dir=path.parent, delete=False) as file:
            json.dump(content, file, indent=1)
        os.replace(file.name, path)
    except OSError as error:
        logger.debug("not cached: %s", error)
