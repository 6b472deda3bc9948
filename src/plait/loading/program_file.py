"""A program's file: its small arrays, its rows as JSON, where those start, and a checksum.

It names the files of its large arrays. All are mapped and never copied, so processes share them.
"""

from __future__ import annotations

import json
import logging
import mmap
import stat
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import xxhash

from plait.ir import Array
from plait.loading import weight_files
from plait.loading.serialisation import Encoder, Supplied, Unstorable, decode
from plait.support.cache_folder import Folder, hash_of
from plait.support.code_digest import is_code_current
from plait.support.host_memory import paused_collection
from plait.support.interrupts import reraise_interrupt
from plait.support.thread_map import thread_map

logger = logging.getLogger("plait.cache")

_ALIGNMENT, _WORD, _CHECKSUM = 64, 8, 16
# Each file of weights costs a mapping, and a little time at each start.
_LEAST_WEIGHT_BYTES, _MOST_WEIGHT_FILES = 128 << 10, 2048
# Each mostly waits for the disk.
_WRITERS = 8


def store(folder: Folder, key: str, program: object, supplied: Supplied) -> int:
    """Its size, with its weights. Raises `OSError` or `Unstorable`."""
    if not is_code_current():
        raise Unstorable("Plait's source has changed since it was imported")
    encoder = Encoder(supplied)
    encoder.encode(program)
    least = _least_weight_bytes(encoder.arrays)
    places: list[str | tuple[int, int]] = []
    weights, content = {}, bytearray()
    for array in encoder.arrays:
        if array.size >= least:
            places.append(name := xxhash.xxh3_128_hexdigest(array.data))
            weights[name] = array.data
        else:
            places.append((len(content), len(content) + array.size))
            content += array.tobytes() + bytes(-array.size % _ALIGNMENT)
    text = json.dumps([places, encoder.rows], separators=(",", ":")).encode()
    content += text + len(content).to_bytes(_WORD, "little")
    content += xxhash.xxh3_128_digest(key.encode() + content)

    _write_weights(folder, weights, len(content))
    folder.write("programs", key, content)
    return sum(map(len, [content, *weights.values()]))


def store_ahead(folder: Folder, arrays: Sequence[Array], stops: Sequence[bool]) -> None:
    """Write the weights of a program that is not ready, until there are any `stops`."""
    least = _least_weight_bytes(arrays)
    large = (array.data for array in arrays if array.size >= least and not stops)
    with suppress(OSError):  # `store` tries again, and reports it.
        _write_weights(folder, {xxhash.xxh3_128_hexdigest(x): x for x in large}, 0, stops)


def _least_weight_bytes(arrays: Sequence[Array]) -> int:
    return max(_LEAST_WEIGHT_BYTES, sum(map(len, arrays)) // _MOST_WEIGHT_FILES)


def _write_weights(
    folder: Folder, weights: Mapping[str, memoryview], spare: int, stops: Sequence[bool] = ()
) -> None:
    """With room for `spare` more bytes. They are verified now, so that the next start is fast."""
    present = {name for name in weights if weight_files.is_stored(folder.sharing(), name)}
    size = sum(map(len, weights.values()))
    folder.make_room(size + spare, sum(len(weights[name]) for name in present))
    missing = [name for name in weights if name not in present]

    def for_each(job: Callable[[str], object]) -> None:
        thread_map(lambda name: stops or job(name), missing, _WRITERS)

    for_each(lambda name: folder.write("weights", name, weights[name]))
    for_each(partial(weight_files.is_stored, folder))


def fetch(folder: Folder, key: str, supplied: Supplied) -> tuple[Any, int] | None:
    """The program, and its size with its weights. None is a miss."""
    try:
        # The weights of a model that was public follow it, if it no longer is.
        was_public = folder.path("programs", key).stat().st_mode & stat.S_IROTH
        shared = folder if was_public else folder.sharing()
        with folder.open("programs", key) as file:
            content = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
            if hash_of(file, key.encode(), content.size - _CHECKSUM) != file.read():
                raise ValueError(f"{file.name} is damaged")
        end = int.from_bytes(content[-_CHECKSUM - _WORD : -_CHECKSUM].tobytes(), "little")
        with paused_collection():
            places, rows = json.loads(content[end : -_CHECKSUM - _WORD].tobytes())
            weights = {x: weight_files.fetch(shared, x) for x in places if isinstance(x, str)}
            arrays = [weights[x] if isinstance(x, str) else content[slice(*x)] for x in places]
            return decode(rows, arrays, supplied), sum(map(len, [content, *weights.values()]))
    # Compiling again reports any cause that lies outside the cache.
    except Exception as error:
        reraise_interrupt(error)
        logger.debug("miss: %r", error)
        return None
