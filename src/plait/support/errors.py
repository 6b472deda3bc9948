"""Every error that Plait raises on purpose, and its warnings."""

import inspect
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from plait.support.text_tables import printable_lines


class PlaitError(Exception):
    """The base of all Plait's errors."""

    def __str__(self) -> str:
        # Messages quote models, and end up on terminals.
        return printable_lines(super().__str__())


class ModelError(PlaitError):
    """The model cannot be read, or its graph is malformed."""


class InputError(PlaitError):
    """An input or an option does not fit the model."""


class UnsupportedError(PlaitError):
    """The model is valid, but uses something that Plait or the chosen backends lack."""


class DeadlineError(PlaitError, TimeoutError):
    """A call was stopped before it had finished."""


class BackendError(PlaitError):
    """A backend could not start, compile or run."""


@contextmanager
def reporting_memory() -> Iterator[None]:
    try:
        yield
    except MemoryError as error:
        raise BackendError(f"out of memory: {error}") from None


def closest(name: str, known: Iterable[str]) -> str:
    """The end of a message about a name that is not among those known."""
    from difflib import get_close_matches

    close = ", ".join(map(repr, get_close_matches(name, known)))
    return f"; the closest are {close}" if close else ""


def warn(message: str) -> None:
    """Warn in the name of the caller's own code, however deep inside Plait the cause lies."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] == "plait":
        frame, level = frame.f_back, level + 1
    warnings.warn(printable_lines(message), stacklevel=level)
