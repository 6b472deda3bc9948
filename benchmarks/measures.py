"""What the benchmarks that time whole calls have in common."""

from __future__ import annotations

import argparse
import multiprocessing
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial

import numpy as np

from benchmarks.cases import THREADS
from plait.support.hardware import cpu_name
from plait.tools.bench.agreement import relative_error
from plait.tools.bench.engines import Tensors, median_time
from plait.tools.bench.rounds import take_turns
from plait.tools.bench.standards import TOLERANCE

# Yields the headings, and then the rows.
Table = Callable[[], Iterator[Sequence[object]]]
Call = Callable[[], np.ndarray]
# In an engine's process.
_call: Call


def check_agreement(results: Iterable[Tensors]) -> None:
    """A wrong result has no speed."""
    first, *others = results
    for other in others:
        if (error := max(relative_error(other[name], first[name]) for name in first)) > TOLERANCE:
            raise SystemExit(f"the results differ by {error:.1e}, so nothing was timed")


def race(calls: Mapping[str, Callable[[], Tensors]]) -> dict[str, list[float]]:
    """Each one's seconds in every round, in this process."""
    check_agreement(call() for call in calls.values())
    return take_turns({name: partial(median_time, call) for name, call in calls.items()})


def race_apart(engines: Mapping[str, Callable[[], Call]]) -> dict[str, list[float]]:
    """Each in a process of its own, which has the machine to itself while it prepares."""

    def turn(process: ProcessPoolExecutor, duration: float) -> float:
        return process.submit(_time, duration).result()

    context = multiprocessing.get_context("spawn")
    with ExitStack() as stack:
        processes = {name: stack.enter_context(ProcessPoolExecutor(1, context)) for name in engines}
        check_agreement(
            [processes[name].submit(_start, engines[name]).result() for name in engines]
        )
        return take_turns({name: partial(turn, each) for name, each in processes.items()})


def _start(prepare: Callable[[], Call]) -> dict[str, np.ndarray]:
    global _call
    _call = prepare()
    return {"result": _call()}


def _time(duration: float) -> float:
    return median_time(_call, duration)


def print_tables(tables: Sequence[Table], description: str | None) -> None:
    """Those that the command line names, or all, in Markdown."""
    by_name = {table.__name__: table for table in tables}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("tables", nargs="*", help=f"any of {', '.join(by_name)}")
    names = parser.parse_args().tables or list(by_name)
    if unknown := set(names).difference(by_name):
        parser.error(f"there is no table {min(unknown)!r}")
    for name in names:
        for number, row in enumerate(by_name[name]()):
            print(f"| {' | '.join(map(str, row))} |", flush=True)
            if number == 0:
                print("|---|" + "--:|" * (len(row) - 1))
        print()
    print(f"{cpu_name()}, {THREADS} threads unless stated, f32.")
