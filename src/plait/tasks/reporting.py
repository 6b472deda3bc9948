"""How a task reports to its caller. Messages name arguments as `max_length=` or `pool=none`."""

import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

logger = logging.getLogger("plait.tasks")


@dataclass(frozen=True)
class Reporter:
    # Given the total and the unit, it gives a function to call with the units just finished.
    progress: Callable[[int | None, str], AbstractContextManager[Callable[[int], None]]]
    # Puts a bad row's error in the caller's terms, before it is stored.
    reword: Callable[[str], str] = str


@contextmanager
def progress_bar(
    total: int | None, unit: str, is_transient: bool = False
) -> Iterator[Callable[[int], None]]:
    """On standard error. It gives a function to call with the units just finished."""
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

    columns = (BarColumn(), MofNCompleteColumn(), unit, TimeRemainingColumn())
    console = Console(stderr=True)
    # By default, what the caller's other threads print would be sent to standard error.
    with Progress(
        *columns,
        console=console,
        transient=is_transient,
        refresh_per_second=2,
        redirect_stdout=False,
    ) as bar:
        task = bar.add_task(unit, total=total)
        yield lambda count: bar.advance(task, count)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
