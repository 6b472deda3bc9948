"""What the command says on stderr. Names and text are the user's, so nothing is read as markup."""

from __future__ import annotations

import io
import logging
import os
import re
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from plait.support.errors import PlaitError
from plait.support.text_tables import printable_lines
from plait.tasks.reporting import progress_bar

# Seconds between two lines of progress in a log, where a bar cannot be redrawn.
LOG_INTERVAL = 10.0
# Quoted text is matched only to be left alone, since it is the user's.
_ARGUMENT = re.compile(r"""`(\w+)=([^`]*)`|(?<!\w)(['"])(?:\\.|(?!\3)[^\\\n])*\3""")


def as_flags(message: str) -> str:
    """The library's `max_length=` becomes --max-length, and its `pool=none` --pool none."""
    return _ARGUMENT.sub(
        lambda m: f"--{m[1].replace('_', '-')} {m[2]}".rstrip() if m[1] else m[0], message
    )


def say(message: str) -> None:
    print(printable_lines(as_flags(message)), file=sys.stderr, flush=True)


def use_utf8() -> None:
    """On Windows, files and pipes would get a code page, which lacks most characters."""
    if sys.platform == "win32" and not os.environ.get("PYTHONIOENCODING"):
        for stream in (sys.stdin, sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper) and stream.encoding != "utf-8":
                stream.reconfigure(encoding="utf-8", errors=stream.errors)


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(record.getMessage())


@contextmanager
def plain_messages() -> Iterator[None]:
    """Show notices, warnings and errors without source lines, and exit with 1 after an error."""
    for logger in map(logging.getLogger, ("plait.tasks", "plait.tools", "plait.serve")):
        logger.handlers, logger.propagate = [_Notices()], False
        logger.setLevel(logging.INFO)
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: say(f"warning: {message}")
        try:
            yield
        except PlaitError as error:
            say(f"error: {error}")
            sys.exit(1)


def progress(total: int | None, unit: str) -> AbstractContextManager[Callable[[int], None]]:
    """Gives a function to call with the number of units that were just finished."""
    is_terminal = sys.stderr.isatty()
    return progress_bar(total, unit, True) if is_terminal else nullcontext(_logged(total, unit))


def _logged(total: int | None, unit: str) -> Callable[[int], None]:
    done, due = 0, time.monotonic() + LOG_INTERVAL

    def advance(count: int) -> None:
        nonlocal done, due
        done += count
        if time.monotonic() >= due:
            say(f"{done:,}/{total:,} {unit}" if total else f"{done:,} {unit}")
            due = time.monotonic() + LOG_INTERVAL

    return advance
