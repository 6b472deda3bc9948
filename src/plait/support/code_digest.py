"""What identifies Plait's own code, for the keys of the cache."""

from __future__ import annotations

import os
import time
from functools import cache
from pathlib import Path

import xxhash

from plait.support.cache_folder import key_of
from plait.support.files import changed_ns, statuses
from plait.support.interrupts import reraise_interrupt

# The packages that shape a program. A stored one can name nothing else.
COVERED = "backends compiler frontends ir loading ops passes runtime support torch".split()  # noqa: SIM905
_IMPORTED_AT = time.time_ns()


@cache
def _sources() -> list[str]:
    """As plain strings, since every start goes through some hundreds of them."""
    root = Path(__file__).parents[1]
    return sorted(
        os.path.join(folder, name)
        for package in COVERED
        for folder, _, names in os.walk(root / package)
        for name in names
        if name.endswith(".py") and not name.startswith(".")
    )


def _hash_of(path: str) -> str:
    with open(path, "rb", buffering=0) as file:
        return xxhash.xxh3_128_hexdigest(file.read())


def is_code_current() -> bool:
    """Whether the source on disk is still what this process has imported, and not an upgrade."""
    try:
        return all(changed_ns(status) < _IMPORTED_AT for status in statuses(_sources()))
    except OSError as error:
        reraise_interrupt(error)
        return False


@cache
def code_digest() -> str:
    """It stands in for a version of the format, and of everything stored.

    It is empty if the code that runs is not on disk: after an upgrade, or in a zip archive.
    """
    try:
        hashes = list(map(_hash_of, _sources()))
    except OSError as error:
        reraise_interrupt(error)
        return ""
    return key_of(hashes) if hashes and is_code_current() else ""
