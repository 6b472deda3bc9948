"""The output file: claimed before the work, and then written whole or not at all."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import BinaryIO

from plait.support.errors import InputError
from plait.support.files import write_failure
from plait.tasks.batch_job.journal import Journal, Settings
from plait.tasks.batch_job.sheet_writer import write_sheet
from plait.tasks.batch_job.table import Table
from plait.tasks.batch_job.writers import write_json_lines, write_npz, write_parquet

_WRITERS: dict[str, Callable[[Iterable[Table], BinaryIO], None]] = {
    ".parquet": write_parquet,
    ".jsonl": write_json_lines,
    ".csv": partial(write_sheet, ","),
    ".tsv": partial(write_sheet, "\t"),
    ".npz": write_npz,
}


@dataclass(frozen=True)
class Destination:
    path: Path
    journal: Journal
    overwrite: bool
    resume: bool

    @property
    def holds_lists(self) -> bool:
        """Whether rows may differ in length."""
        return self.path.suffix.lower() != ".npz"

    def begin(self, settings: Settings, as_version_1: Callable[[], Settings]) -> None:
        """Go on with the unfinished run, or else discard it, now that a new one can start."""
        with writing(self.path):
            if self.resume and not self.journal.is_empty:
                self.journal.resume(settings, as_version_1)
            else:
                self.journal.start(settings)

    def write(self, tables: Iterable[Table]) -> None:
        """`tables` is iterated more than once, unless the output holds lists."""
        with writing(self.path):
            with self.journal.whole_file(Path(os.path.realpath(self.path))) as file:
                _WRITERS[self.path.suffix.lower()](tables, file)
                # Again, since another program may have written there meanwhile.
                _check_vacant(self.path, self.overwrite)
            self.journal.clear()


@contextmanager
def claim(path: Path, overwrite: bool, resume: bool) -> Iterator[Destination]:
    """Keeps other runs from the output. Its `.partial` folder stays only if it holds results."""
    if path.suffix.lower() not in _WRITERS:
        raise InputError(
            f"cannot write {str(path)!r}: expected a .parquet, .jsonl, .csv, .tsv or .npz file"
        )
    # Beside the final file, since a rename is atomic only within a file system.
    folder = Path(f"{os.path.realpath(path)}.partial")
    with _locked(folder, path):
        journal = Journal(folder)
        try:
            _check_vacant(path, overwrite)
            if not (journal.is_empty or resume or overwrite):
                raise InputError(
                    f"{str(folder)!r} holds an unfinished run: pass `resume=` to finish it, "
                    "or `overwrite=` to start again"
                )
            yield Destination(path, journal, overwrite, resume)
        finally:
            if journal.is_empty:
                with suppress(OSError):
                    journal.clear()


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot write {str(path)!r}: {write_failure(error)}") from None


@contextmanager
def _locked(folder: Path, output: Path) -> Iterator[None]:
    """The system releases the lock of a process that is killed."""
    from filelock import FileLock, Timeout

    lock = FileLock(folder / "lock", timeout=0)
    with writing(output):
        folder.mkdir(exist_ok=True)
        try:
            lock.acquire()
        except Timeout:
            raise InputError(f"another run is writing {str(output)!r}") from None
    try:
        yield
    finally:
        # Removed while it is held, or it might be the next run's lock that goes.
        with suppress(OSError):
            os.unlink(lock.lock_file)
        lock.release()
        if sys.platform == "win32":  # There it can go only if nobody has it open.
            with suppress(OSError):
                os.unlink(lock.lock_file)
        with suppress(OSError):
            folder.rmdir()


def _check_vacant(path: Path, overwrite: bool) -> None:
    label = repr(str(path))
    if not path.exists():
        return
    if not path.is_file():
        raise InputError(f"cannot write {label}: it exists, and is not a file")
    if not overwrite:
        raise InputError(f"{label} exists: pass `overwrite=` to replace it")
    if sys.platform == "win32":
        # It could not be replaced while Excel has it, which is better known before the work.
        with writing(path):
            path.open("rb+").close()
