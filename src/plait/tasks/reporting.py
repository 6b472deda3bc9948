"""How a task reports to its caller. Notices go to the logger `plait.tasks`."""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager

# Given the total and the unit, it gives a function to call with the units that were just finished.
Progress = Callable[[int | None, str], AbstractContextManager[Callable[[int], None]]]

logger = logging.getLogger("plait.tasks")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
