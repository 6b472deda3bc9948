"""Takes rows through a job and into the journal, in their own order and in constant memory."""

from __future__ import annotations

import os
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from typing import Protocol

from plait.model import Model
from plait.support.errors import InputError
from plait.tasks.batch_job.destination import Destination, writing
from plait.tasks.batch_runner import BatchRunner
from plait.tasks.reporting import Reporter, counted, logger
from plait.tasks.rows import Example, Result, Row

# The results of each batch, in the batches' order.
Results = Generator[list[Result], None, None]
Runner = Callable[[BatchRunner, Model, Iterable[list[Example]]], Results]


class Job(Protocol):
    def batches(self, rows: Iterator[Row]) -> Iterable[list[Example]]: ...


def run_here(step: BatchRunner, model: Model, batches: Iterable[list[Example]]) -> Results:
    yield from map(partial(step.run, model), batches)


def run_on_ray(
    address: str | None, step: BatchRunner, model: Model, batches: Iterable[list[Example]]
) -> Results:
    from plait.ray import _origin
    from plait.tasks.batch_job.ray_actors import mapped_on_ray

    origin = _origin(model, {})
    model.close()
    yield from mapped_on_ray(step.run, origin, batches, address)


@dataclass
class Tally:
    """Of the rows in the journal, those of earlier runs included."""

    rows: int = 0
    failed: int = 0
    empty: int = 0
    cut: int = 0
    first_failed: Row | None = None
    first_empty: Row | None = None
    first_cut: Row | None = None

    def add(self, results: Sequence[Result]) -> None:
        self.rows += len(results)
        for row, _ in results:
            if row.is_empty:
                self.empty, self.first_empty = self.empty + 1, self.first_empty or row
            elif row.error:
                self.failed, self.first_failed = self.failed + 1, self.first_failed or row
            elif row.is_cut:
                self.cut, self.first_cut = self.cut + 1, self.first_cut or row


def stream(
    job: Job,
    run: Callable[[Iterable[list[Example]]], Results],
    rows: Iterable[Row],
    total: int | None,
    unit: str,
    destination: Destination,
    skip_errors: bool,
    reporter: Reporter,
) -> Tally:
    """Run the rows that the journal lacks. Reading and writing overlap with the model."""
    journal, tally = destination.journal, Tally()
    numbered = (replace(row, index=index) for index, row in enumerate(rows))
    remaining = _past_saved(destination, numbered, tally)
    if done := tally.rows:
        logger.info(f"Resuming after {counted(done, 'row')}.")

    def save(results: Sequence[Result]) -> None:
        results = [
            (replace(row, error=reporter.reword(row.error)) if row.error else row, outputs)
            for row, outputs in results
        ]
        with writing(destination.path):
            journal.append(results)
        tally.add(results)

    def checked(batches: Iterable[list[Result]]) -> Iterator[list[Result]]:
        for results in batches:
            bad = next((row for row, _ in results if row.error and not row.is_empty), None)
            if bad and not skip_errors:
                raise InputError(f"{bad.error} (or go on past it with `resume=` `skip_errors=`)")
            advance(len(results))
            yield results

    with (
        reporter.progress(total and total - done, f"{unit}s") as advance,
        closing(_batches(job, remaining)) as batches,
        closing(run(batches)) as computed,
        ThreadPoolExecutor(1) as writer,
    ):
        saving = writer.submit(lambda: None)
        for results in _in_order(checked(computed), done):
            saving.result()
            saving = writer.submit(save, results)
        saving.result()
    return tally


def _batches(job: Job, rows: Iterator[Row]) -> Generator[list[Example], None, None]:
    """Closing it closes the job's own iterator, which may have threads."""
    yield from job.batches(rows)


def _past_saved(destination: Destination, rows: Iterator[Row], tally: Tally) -> Iterator[Row]:
    """Saved rows count as far as they are those that are read now, as with other quoting."""
    for number, results in enumerate(destination.journal):
        found = list(islice(rows, len(results)))
        if len(found) < len(results) or not all(map(_is_same, found, (r for r, _ in results))):
            kept = f"the first {tally.rows:,}"
            logger.info(f"The saved rows past {kept} are not the input's: redoing them.")
            with writing(destination.path):
                destination.journal.truncate(number)
            return chain(found, rows)
        tally.add(results)
    return rows


def _is_same(found: Row, saved: Row) -> bool:
    """Of a row that has no results, the texts do not matter."""
    places = {(os.path.normpath(row.path), row.number) for row in (found, saved)}
    texts = {(row.text, row.text_pair) for row in (found, saved)}
    return len(places) == 1 and (len(texts) == 1 or bool(found.error and saved.error))


def _in_order(batches: Iterable[list[Result]], start: int) -> Iterator[list[Result]]:
    """Consecutive rows, whenever those that have come leave no gap: at the end of each window."""
    waiting: dict[int, Result] = {}
    end = start
    for results in batches:
        waiting.update((result[0].index, result) for result in results)
        end = max(end, *(row.index + 1 for row, _ in results))
        if len(waiting) == end - start:
            yield [waiting.pop(index) for index in range(start, end)]
            start = end
    assert not waiting
