"""A program's file: its arrays, its rows as JSON, where those start, and a checksum.

The arrays are mapped and never copied, so all processes share one set of weights.
"""

from __future__ import annotations

import json
import logging
import mmap
import time
from collections.abc import Iterator
from functools import cache
from itertools import accumulate
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import xxhash

from plait.cache.folder import Folder, hash_of, key_of
from plait.cache.records import Encoder, Supplied, Unstorable, decode
from plait.interrupts import reraise_interrupt

logger = logging.getLogger(__name__)

_ALIGNMENT, _WORD, _CHECKSUM = 64, 8, 16
_IMPORTED_AT = time.time()


@cache
def _sources() -> list[Path]:
    return sorted(Path(__file__).parent.parent.rglob("*.py"))


def _is_code_current() -> bool:
    """Whether the source on disk is still what this process has imported, and not an upgrade."""
    try:
        return all(file.stat().st_ctime < _IMPORTED_AT for file in _sources())
    except OSError:
        return False


@cache
def code_digest() -> str:
    """Of all Plait's source. It stands in for a version of the format, and of everything stored."""
    return key_of([xxhash.xxh3_128_hexdigest(file.read_bytes()) for file in _sources()])


def store(folder: Folder, key: str, program: object, supplied: Supplied) -> None:
    """Raises `OSError` or `Unstorable`."""
    if not _is_code_current():
        raise Unstorable("Plait's source has changed since it was imported")
    encoder = Encoder(supplied)
    encoder.encode(program)
    sizes = [array.size for array in encoder.arrays]
    *starts, end = accumulate((size + -size % _ALIGNMENT for size in sizes), initial=0)
    text = json.dumps([starts, sizes, encoder.rows], separators=(",", ":")).encode()

    def pieces() -> Iterator[Any]:
        for array in encoder.arrays:
            yield from (array, bytes(-array.size % _ALIGNMENT))
        yield from (text, end.to_bytes(_WORD, "little"))

    def fill(file: BinaryIO) -> None:
        checksum = xxhash.xxh3_128(key.encode())
        for piece in pieces():
            checksum.update(piece)
            file.write(piece)
        file.write(checksum.digest())

    folder.write("programs", key, end + len(text) + _WORD + _CHECKSUM, fill)


def fetch(folder: Folder, key: str, supplied: Supplied) -> Any:
    """None is a miss."""
    try:
        with folder.open("programs", key) as file:
            content = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
            if hash_of(file, key.encode(), content.size - _CHECKSUM) != file.read():
                raise ValueError(f"{file.name} is damaged")
        end = int.from_bytes(content[-_CHECKSUM - _WORD : -_CHECKSUM].tobytes(), "little")
        starts, sizes, rows = json.loads(content[end : -_CHECKSUM - _WORD].tobytes())
        arrays = [content[start : start + size] for start, size in zip(starts, sizes, strict=True)]
        return decode(rows, arrays, supplied)
    # Compiling again reports any cause that lies outside the cache.
    except Exception as error:
        reraise_interrupt(error)
        logger.debug("miss: %r", error)
        return None
