"""The output file: checked before the work, and then written whole or not at all."""

from __future__ import annotations

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from plait.cli.inference.table import Table
from plait.cli.inference.writers import write_npz, write_parquet
from plait.errors import InputError

_WRITERS = {".parquet": write_parquet, ".npz": write_npz}


@dataclass(frozen=True)
class Destination:
    path: Path
    overwrite: bool

    @classmethod
    def checked(cls, path: Path, overwrite: bool) -> Self:
        if path.suffix.lower() not in _WRITERS:
            raise InputError(f"cannot write {str(path)!r}: expected a .parquet or .npz file")
        destination = cls(path, overwrite)
        with destination._partial() as partial:
            destination._check_vacant()
            partial.touch()
        return destination

    @property
    def holds_lists(self) -> bool:
        """Whether rows may differ in length."""
        return self.path.suffix.lower() == ".parquet"

    def write(self, table: Table) -> None:
        with self._partial() as partial:
            with partial.open("xb") as file:
                _WRITERS[self.path.suffix.lower()](table, file)
                file.flush()
                os.fsync(file.fileno())
            # Again, since another run may have finished meanwhile.
            self._check_vacant()
            partial.replace(os.path.realpath(self.path))

    def _check_vacant(self) -> None:
        label = repr(str(self.path))
        if not self.path.exists():
            return
        if not self.path.is_file():
            raise InputError(f"cannot write {label}: it exists, and is not a file")
        if not self.overwrite:
            raise InputError(f"{label} exists: pass --overwrite to replace it")

    @contextmanager
    def _partial(self) -> Iterator[Path]:
        # In the folder of the final file, since a rename is atomic only within a file system.
        partial = Path(os.path.realpath(self.path)).with_name(f".plait-{uuid.uuid4().hex}.partial")
        try:
            yield partial
        except OSError as error:
            raise InputError(
                f"cannot write {str(self.path)!r}: {error.strerror or error}"
            ) from None
        finally:
            with suppress(OSError):
                partial.unlink()
