"""Finds the files that the INPUT arguments stand for, and what they hold."""

from __future__ import annotations

import glob
import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

import xxhash

from plait.loading import npy_files
from plait.support.errors import InputError
from plait.tasks.reporting import counted, logger


class Kind(StrEnum):
    LINES = "lines of text"
    CSV = "CSV"
    EXCEL = "Excel sheets"
    JSON_LINES = "JSON Lines"
    PARQUET = "Parquet"
    IMAGES = "images"
    TENSORS = "tensors"


TABLES = (Kind.CSV, Kind.EXCEL, Kind.JSON_LINES, Kind.PARQUET)
TEXTS = (Kind.LINES, *TABLES)

_SUFFIXES = {
    Kind.LINES: (".txt", ""),  # A pipe has no suffix.
    Kind.CSV: (".csv", ".tsv"),
    Kind.EXCEL: (".xlsx", ".xlsm"),
    Kind.JSON_LINES: (".jsonl", ".ndjson"),
    Kind.PARQUET: (".parquet",),
    Kind.TENSORS: npy_files.SUFFIXES,
    # Pillow needs a plugin for HEIC, but a photo that is refused is better than one left out.
    Kind.IMAGES: (
        *(".jpg", ".jpeg", ".jfif", ".png", ".webp", ".avif", ".heic", ".heif"),
        *(".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm"),
    ),
}
_KINDS = {suffix: kind for kind, suffixes in _SUFFIXES.items() for suffix in suffixes}


@dataclass(frozen=True)
class Inputs:
    kind: Kind
    paths: list[str]

    def fingerprint(self) -> str | None:
        """What changes when they do. A pipe has none."""
        hasher = xxhash.xxh3_128()
        for path in self.paths:
            if self.kind is Kind.IMAGES:
                content = _stamp(path)
            elif os.path.isfile(path):
                content = _digest(path)
            else:
                return None
            hasher.update(ascii((os.path.normpath(path), content)).encode())
        return hasher.hexdigest()


def find_inputs(arguments: Sequence[str], output: Path, own: Path, has_columns: bool) -> Inputs:
    """The run's `own` folder may lie inside one of the inputs, and is left out.

    With `has_columns`, a text file is a table, as spreadsheets save one with tabs.
    """

    def kind_of(path: str) -> Kind | None:
        return Kind.CSV if has_columns and _kind(path) is Kind.LINES else _kind(path)

    if not (paths := [path for path in _matches(arguments) if not _is_in(own, path)]):
        raise InputError(f"no file matches {arguments[0]!r}")
    if images := [path for path in paths if _kind(path) is Kind.IMAGES]:
        if others := [path for path in paths if _kind(path) is not Kind.IMAGES]:
            total, first = counted(len(others), "file"), others[0]
            logger.info(f"Left out {total} without the suffix of an image; the first is {first!r}.")
        return Inputs(Kind.IMAGES, images)

    # An earlier output has a column of text too, so its rows would be read as new ones.
    if os.path.realpath(output) in map(os.path.realpath, paths):
        raise InputError(f"the output {str(output)!r} is among the inputs: write it elsewhere")
    kind = kind_of(paths[0])
    if kind is None:
        raise InputError(
            f"cannot read {paths[0]!r}: expected images, or a .txt, .csv, .tsv, .xlsx, .jsonl, "
            ".parquet, .npy or .npz file"
        )
    if other := next((path for path in paths if kind_of(path) is not kind), None):
        raise InputError(f"{paths[0]!r} holds {kind}, but {other!r} does not: run them apart")
    if kind is Kind.TENSORS and len(paths) > 1:
        raise InputError(f"tensors must come in one file, found {len(paths)}")
    return Inputs(kind, paths)


def _matches(arguments: Sequence[str]) -> list[str]:
    from plait.data import from_files

    for argument in arguments:
        if glob.escape(argument) == argument and not os.path.lexists(os.path.expanduser(argument)):
            raise InputError(f"cannot read {argument!r}: No such file or directory")
    # Excel keeps such a file beside each workbook that is open.
    return [path for path in from_files(arguments) if not Path(path).match("~$*.xls[xm]")]


def _is_in(folder: Path, path: str) -> bool:
    parent = Path(path).parent
    return parent.name == folder.name and parent.samefile(folder)


def _kind(path: str) -> Kind | None:
    return _KINDS.get(Path(path).suffix.lower())


def _digest(path: str) -> str:
    try:
        with open(path, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise InputError(f"cannot read {path!r}: {error.strerror}") from None


def _stamp(path: str) -> str:
    """Reading every image before the first result would take too long."""
    try:
        status = os.stat(path)
    except OSError:
        return "unreadable"  # It becomes a bad row when its turn comes.
    return f"{status.st_size} {status.st_mtime_ns}"
