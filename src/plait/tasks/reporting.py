"""How a task reports to its caller. Messages name arguments as `max_length=` or `pool=none`."""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass

logger = logging.getLogger("plait.tasks")


@dataclass(frozen=True)
class Reporter:
    # Given the total and the unit, it gives a function to call with the units just finished.
    progress: Callable[[int | None, str], AbstractContextManager[Callable[[int], None]]]
    # Puts a bad row's error in the caller's terms, before it is stored.
    reword: Callable[[str], str] = str


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
