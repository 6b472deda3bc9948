"""Maps a stream over Ray Data's actors, each of which holds the model, for `plait run --ray`."""

from __future__ import annotations

import logging
import pickle
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from functools import cached_property
from itertools import count
from typing import Any, TypeVar

from plait.loading.model_source import ModelSource
from plait.model import Model
from plait.ray import _Parcel, keep_to_assigned_cores
from plait.support.errors import BackendError, PlaitError
from plait.tasks.batch_job.ray_connection import connected
from plait.tasks.batch_job.ray_mailbox import open_mailbox, posted_numbers

T = TypeVar("T")
R = TypeVar("R")

ITEMS_PER_ACTOR = 4  # In flight: enough that one slow item does not leave the others idle.


def mapped_on_ray(
    function: Callable[[Model, T], R], origin: ModelSource, items: Iterable[T], address: str | None
) -> Iterator[R]:
    """The function's result for each item, in order. Each actor loads the model once.

    Without an address, a local Ray lasts as long as the iteration.
    """
    with connected(address):
        from ray.exceptions import RayError

        try:
            # A local Ray sees the model's files, so copies would only take memory.
            parcel = _Parcel.of(origin) if address else _Parcel(origin, {})
            yield from _mapped(function, parcel, iter(items))
        except RayError as error:
            raise BackendError(f"Ray could not finish the work: {error}") from error


def _mapped(function: Callable[[Model, T], R], parcel: _Parcel, items: Iterator[T]) -> Iterator[R]:
    import ray

    actors = max(int(ray.available_resources().get("CPU", 0)), 1)
    mailbox = open_mailbox()
    posted, is_exhausted, failure = 0, False, None

    with closing(_outcomes(function, parcel, mailbox, actors)) as outcomes:
        for number in count():
            while not is_exhausted and posted < number + ITEMS_PER_ACTOR * actors:
                try:
                    item = next(items)
                except Exception as error:
                    # It is raised in its turn, after the results of the items before it.
                    failure = None if isinstance(error, StopIteration) else error
                    is_exhausted = True
                    ray.get(mailbox.close.remote())
                else:
                    ray.get(mailbox.post.remote(pickle.dumps(item)))
                    posted += 1
            if number == posted:
                break
            result, refusal = pickle.loads(next(outcomes))
            if refusal is not None:
                raise refusal
            mailbox.discard.remote(number)
            yield result
    if failure is not None:
        raise failure


def _outcomes(
    function: Callable[[Model, Any], Any], parcel: _Parcel, mailbox: Any, actors: int
) -> Generator[bytes, None, None]:
    """The pickled outcome of each item that is posted to the mailbox, in order."""
    import ray.data

    logging.getLogger("ray.data").setLevel(logging.CRITICAL)  # Its errors are raised as well.
    dataset = posted_numbers(mailbox).map_batches(
        _Worker,
        fn_constructor_args=(function, parcel, mailbox),
        batch_size=None,
        compute=ray.data.ActorPoolStrategy(size=actors),
        num_cpus=1,
    )
    batches: Any = dataset.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0)
    for batch in batches:
        yield from batch["outcome"].to_pylist()


class _Worker:
    """What each actor runs."""

    def __init__(
        self, function: Callable[[Model, Any], Any], parcel: _Parcel, mailbox: Any
    ) -> None:
        keep_to_assigned_cores()
        self._function, self._parcel, self._mailbox = function, parcel, mailbox

    @cached_property
    def _model(self) -> Model:
        """Loaded for the first item, so that a failure to load is that item's outcome."""
        return self._parcel.load()

    def __call__(self, batch: dict[str, Any]) -> Any:
        import pyarrow as pa

        return pa.table({"outcome": [self._outcome(int(number)) for number in batch["number"]]})

    def _outcome(self, number: int) -> bytes:
        import ray

        item = pickle.loads(ray.get(self._mailbox.read.remote(number)))
        try:
            return pickle.dumps((self._function(self._model, item), None))
        except PlaitError as error:
            return pickle.dumps((None, error))
