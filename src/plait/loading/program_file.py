"""A program's file: its arrays, its rows as JSON, where those start, and a checksum.

The arrays are mapped and never copied, so all processes share one set of weights.
"""

from __future__ import annotations

import json
import logging
import mmap
from collections.abc import Iterator
from itertools import accumulate
from typing import Any, BinaryIO

import numpy as np
import xxhash

from plait.loading.serialisation import Encoder, Supplied, Unstorable, decode
from plait.support.cache_folder import Folder, hash_of
from plait.support.code_digest import is_code_current
from plait.support.interrupts import reraise_interrupt

logger = logging.getLogger("plait.cache")

_ALIGNMENT, _WORD, _CHECKSUM = 64, 8, 16


def store(folder: Folder, key: str, program: object, supplied: Supplied) -> None:
    """Raises `OSError` or `Unstorable`."""
    if not is_code_current():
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
