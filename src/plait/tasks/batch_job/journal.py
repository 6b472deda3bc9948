"""What a run has finished so far, kept on disk so that it can be resumed after a kill.

`run.json` holds the format's version, and the settings that the results depend on. `0.part`,
`1.part` and so on hold consecutive rows. Each is a `.npz` file: `index` is UTF-8 JSON, with the
rows and their outputs' shapes, and `arr_N` holds output N of all the good rows, flattened. Outputs
of records, such as entities, are in the index. A file gets its name only once it is whole and on
disk, so whatever has a name counts exactly once.

Every later release must resume such a folder. So the settings' names, their fingerprints and the
fields of `Row` stay as they are, and a new flag must be null or false unless it is asked for. A
change to what the rows hold needs a new version. Version 2 added pairs of texts, and the settings
that `migration.py` lists. Version 3 added records and `Row.is_empty`, so empty cells that earlier
versions saved stay bad rows, as they were reported. It also corrected some tokenizers, so a folder
of version 2 whose fingerprint for that differs is computed again.
"""

from __future__ import annotations

import json
import math
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from plait.support.errors import InputError
from plait.support.files import sync
from plait.tasks.batch_job.table import joined, storable
from plait.tasks.rows import Result, Row

VERSION = 3
INPUT, TASK, TOKENIZING = "the input", "--task", "the tokenizer's configuration"

Settings = Mapping[str, Any]

_PARTS = "[0-9]*.part"
_START_AGAIN = "pass `overwrite=` without `resume=` to start again"


class Journal:
    """Its folder exists, and is locked."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._header = folder, folder / "run.json"
        self._scratch = folder / "writing"
        self._parts = len(list(folder.glob(_PARTS))) if self._header.exists() else 0

    @property
    def is_empty(self) -> bool:
        return not self._parts

    @property
    def predates_tasks(self) -> bool:
        """Whether its rows were saved by a release in which `plait run` picked no task."""
        return not self.is_empty and TASK not in self._recorded()[1]

    @property
    def task(self) -> str | None:
        """That of its rows, as their settings name it."""
        return None if self.is_empty else self._recorded()[1].get(TASK)

    def start(self, settings: Settings) -> None:
        self.clear()
        self._describe(settings)

    def resume(self, settings: Settings, as_version_1: Callable[[], Settings]) -> None:
        """Refuse other settings. Rows that an earlier release got wrong are dropped."""
        version, recorded = self._recorded()
        earlier = as_version_1() if version == 1 else settings
        if version == 2:
            earlier = {**settings, TOKENIZING: recorded.get(TOKENIZING)}
        self._check_same(recorded, earlier)
        if any((earlier.get(name) or None) != (value or None) for name, value in settings.items()):
            self.truncate(0)
        if version < VERSION:
            # A run that predates tasks must still do so if it is stopped again.
            self._describe({k: v for k, v in settings.items() if k != TASK or v or k in recorded})

    def truncate(self, parts: int) -> None:
        """The last goes first, so that there is no gap if this is cut short."""
        while self._parts > parts:
            self._part(self._parts - 1).unlink(missing_ok=True)
            self._parts -= 1

    def append(self, results: Sequence[Result]) -> None:
        good = [outputs for row, outputs in results if not row.error]
        first = good[0] if good else {}
        # Joined, all records would be as wide as the one with the longest text.
        records = {
            name: [(each[name].dtype.descr, each[name].tolist()) for each in good]
            for name in first
            if first[name].dtype.names
        }
        shapes = {n: [each[n].shape for each in good] for n in first if n not in records}
        index = {"rows": [vars(row) for row, _ in results], "shapes": shapes, "records": records}
        # A path that is not Unicode holds surrogates.
        spelt = json.dumps(index, ensure_ascii=False).encode(errors="surrogatepass")
        values = [storable(joined([each[name] for each in good])) for name in shapes]
        with self.whole_file(self._part(self._parts)) as file:
            np.savez(file, *values, index=np.frombuffer(spelt, np.uint8))
        self._parts += 1

    def __iter__(self) -> Iterator[list[Result]]:
        for path in map(self._part, range(self._parts)):
            with self._reading(path), path.open("rb") as file:
                results = _unpacked(np.lib.npyio.NpzFile(file))
            yield results

    def clear(self) -> None:
        # The header goes first: parts without one are ignored, should this be cut short.
        for path in (self._header, self._scratch, *self.folder.glob(_PARTS)):
            path.unlink(missing_ok=True)
        self._parts = 0

    @contextmanager
    def whole_file(self, path: Path) -> Iterator[BinaryIO]:
        """A file that appears at `path`, in the same file system, whole or not at all."""
        try:
            with self._scratch.open("wb") as file:
                yield file
                sync(file)
            self._scratch.replace(path)
        finally:
            self._scratch.unlink(missing_ok=True)

    def _recorded(self) -> tuple[int, Settings]:
        with self._reading(self._header):
            header = json.loads(self._header.read_bytes())
            if (version := header["version"]) not in range(1, VERSION + 1):
                raise self._refusal(f"its format is {version}, and Plait's {VERSION}")
            return version, dict(header["settings"])

    def _describe(self, settings: Settings) -> None:
        with self.whole_file(self._header) as file:
            file.write(json.dumps({"version": VERSION, "settings": settings}).encode())

    def _check_same(self, recorded: Settings, settings: Settings) -> None:
        """Settings that are named like flags are shown. The others are fingerprints."""
        if settings[INPUT] is None:
            raise self._refusal("a pipe may not give the same input twice")
        for name, value in json.loads(json.dumps(settings)).items():
            if name not in recorded and not name.startswith("-"):
                continue  # An earlier release did not take this fingerprint.
            if (before := recorded.get(name) or None) != (value or None):
                shown = f"was {before or 'not set'}, and is now {value or 'not set'}"
                argument = f"`{name[2:].replace('-', '_')}=` {shown}"
                raise self._refusal(argument if name.startswith("-") else f"{name} has changed")

    def _part(self, number: int) -> Path:
        return self.folder / f"{number}.part"

    @contextmanager
    def _reading(self, path: Path) -> Iterator[None]:
        try:
            yield
        except (OSError, EOFError, ValueError, KeyError, TypeError, zipfile.BadZipFile) as error:
            raise self._refusal(f"{path.name} is damaged ({error})") from None

    def _refusal(self, reason: str) -> InputError:
        return InputError(f"cannot resume from {str(self.folder)!r}: {reason}; {_START_AGAIN}")


def _unpacked(part: Mapping[str, Any]) -> list[Result]:
    index = json.loads(part["index"].tobytes())
    results: list[Result] = [(Row(**fields), {}) for fields in index["rows"]]
    good = [outputs for row, outputs in results if not row.error]
    for number, (name, shapes) in enumerate(index["shapes"].items()):
        values, sizes = part[f"arr_{number}"], list(map(math.prod, shapes))
        for outputs, shape, size, end in zip(good, shapes, sizes, accumulate(sizes), strict=True):
            outputs[name] = values[end - size : end].reshape(shape)
    for name, records in index.get("records", {}).items():
        for outputs, (fields, items) in zip(good, records, strict=True):
            outputs[name] = np.array(list(map(tuple, items)), list(map(tuple, fields)))
    return results
