"""LiteRT raises Python's own errors. These are both those and Plait's."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from plait.support.errors import PlaitError, UnsupportedError


class ArgumentError(PlaitError, ValueError):
    """A bad model, index or value."""


class RunError(PlaitError, RuntimeError):
    """Resizing, allocating or invoking has failed."""


class DelegateError(UnsupportedError, ValueError, OSError):
    """LiteRT raises one type for a missing library, and the other for a missing device."""


@contextmanager
def raising(kind: type[PlaitError]) -> Iterator[None]:
    try:
        yield
    except PlaitError as error:
        raise kind(*error.args) from None
