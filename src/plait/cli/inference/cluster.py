"""Maps a stream over Ray Data's actors, for `plait run --ray`.

Ray Data cannot read from an iterator in this process. So the items wait in a mailbox, and the
dataset is the stream of their numbers, any part of which Ray can run again after a failure.
"""

from __future__ import annotations

import asyncio
import io
import logging
import os
import pickle
import secrets
import site
import socket
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import cached_property
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar
from urllib.parse import urlsplit

import cloudpickle

from plait.errors import BackendError, InputError, PlaitError
from plait.model import Model
from plait.options import allowed_threads
from plait.ray import _keep_to_assigned_cores, _origin, _Parcel, _require_ray

T = TypeVar("T")
R = TypeVar("R")

ITEMS_PER_ACTOR = 4  # In flight: enough that one slow item does not leave the others idle.
CONNECT_SECONDS = 5

_LOCAL_TOKEN = secrets.token_hex(32)  # Ray reads only one in each process.
_QUIET: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}


def mapped_on_ray(
    start: Callable[[], Callable[[T], R]], items: Iterable[T], address: str | None
) -> Iterator[R]:
    """The results of `start()` on each item, in order. Each actor calls `start` once.

    Without an address, a local Ray lasts as long as the iteration.
    """
    _require_ray()
    with _clean_stdout(), local_ray() if address is None else _connected(address):
        from ray.exceptions import RayError

        try:
            yield from _mapped(start, iter(items))
        except RayError as error:
            raise BackendError(f"Ray could not finish the work: {error}") from error


@contextmanager
def local_ray(cpus: int | None = None) -> Iterator[None]:
    """A Ray of our own, which listens on loopback and contacts no other host."""
    private = _environment(
        # Despite its name, this works on every system: Ray uses loopback, and does not look for
        # its own address by a route to 8.8.8.8.
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
        RAY_USAGE_STATS_ENABLED="0",
        RAY_AUTH_TOKEN=_LOCAL_TOKEN,  # Otherwise Ray keeps one in the home folder.
    )
    with private, TemporaryDirectory(prefix="plait-ray-") as home:
        import ray
        from ray._private import ray_constants

        if ray.is_initialized():
            raise BackendError("cannot start a local Ray: this process is already connected to one")
        # Even with reports off, Ray asks the clouds' metadata servers where it is running, unless
        # this file is in its home folder. The workers get the real folder back.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        for_workers = {"env_vars": {"HOME": str(Path.home())}}
        # Ray read the switch for loopback when it was imported. Its children read it anew.
        was_enabled, ray_constants.ENABLE_RAY_CLUSTER = ray_constants.ENABLE_RAY_CLUSTER, False
        try:
            with _environment(HOME=home, PYTHONUSERBASE=site.getuserbase()):
                ray.init(
                    "local",
                    num_cpus=cpus or allowed_threads(),
                    resources={"TPU": 0},  # Finding one leads to a metadata server too.
                    include_dashboard=False,
                    runtime_env=for_workers,
                    **_QUIET,
                )
            yield
        finally:
            ray.shutdown()
            ray_constants.ENABLE_RAY_CLUSTER = was_enabled


@contextmanager
def _connected(address: str) -> Iterator[None]:
    import ray

    try:
        if address != "auto":
            # Ray itself would keep trying for many minutes.
            socket.create_connection(_host_and_port(address), CONNECT_SECONDS).close()
        ray.init(address, **_QUIET)
    except (OSError, RuntimeError) as error:
        raise BackendError(f"cannot connect to Ray at {address!r}: {error}") from None
    try:
        yield
    finally:
        ray.shutdown()


def _host_and_port(address: str) -> tuple[str, int]:
    with suppress(ValueError):
        parts = urlsplit(f"//{address}")
        if parts.hostname and parts.port and not parts.path:
            return parts.hostname, parts.port
    raise InputError(f"Ray's address must be HOST:PORT or 'auto', found {address!r}")


@contextmanager
def _clean_stdout() -> Iterator[None]:
    """Ray has no setting that keeps its notices, such as a worker's death, out of the results."""
    from ray._private import worker

    printer = worker.print_to_stdstream

    def to_stderr(data: dict[str, Any], ignore_prefix: bool) -> None:
        printer(data | {"is_err": True}, ignore_prefix)

    # Its core would also log a false alarm about each of Ray Data's own actors.
    with _environment(RAY_BACKEND_LOG_LEVEL=os.environ.get("RAY_BACKEND_LOG_LEVEL", "fatal")):
        worker.print_to_stdstream = to_stderr
        try:
            yield
        finally:
            worker.print_to_stdstream = printer


@contextmanager
def _environment(**values: str) -> Iterator[None]:
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            del os.environ[name]
        os.environ.update(before)


def _mapped(start: Callable[[], Callable[[T], R]], items: Iterator[T]) -> Iterator[R]:
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    actors = max(int(ray.available_resources().get("CPU", 0)), 1)
    # On this machine, so that no other's failure can lose the items.
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    mailbox: Any = ray.remote(_Mailbox).options(num_cpus=0, scheduling_strategy=here).remote()
    posted, is_exhausted, failure = 0, False, None

    with closing(_outcomes(_Start(start), mailbox, actors)) as outcomes:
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
                    ray.get(mailbox.post.remote(cloudpickle.dumps(item)))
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


def _outcomes(start: _Start, mailbox: Any, actors: int) -> Generator[bytes, None, None]:
    """The pickled outcome of each item that is posted to the mailbox, in order."""
    import ray.data

    def numbers(_: object) -> Iterator[dict[str, list[int]]]:
        for number in count():
            if not ray.get(mailbox.wait_for.remote(number)):
                return
            yield {"number": [number]}

    seed = ray.data.from_items([0])  # One row, which `numbers` turns into the whole stream.
    context = seed.context
    context.target_max_block_size = 1  # Each row moves on at once, without waiting for others.
    context.execution_options.preserve_order = True
    context.execution_no_progress_timeout_s = -1  # The items may come from a pipe that pauses.
    context.enable_progress_bars = context.print_on_execution_start = False
    logging.getLogger("ray.data").setLevel(logging.CRITICAL)  # Its errors are raised as well.

    dataset = seed.map_batches(numbers, batch_size=None, num_cpus=0).map_batches(
        _Worker,
        fn_constructor_args=(start, mailbox),
        batch_size=None,
        compute=ray.data.ActorPoolStrategy(size=actors),
        num_cpus=1,
    )
    batches: Any = dataset.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0)
    for batch in batches:
        yield from batch["outcome"].to_pylist()


class _Mailbox:
    """Keeps each item until its result has arrived, in case Ray has to try it again."""

    def __init__(self) -> None:
        self._items: dict[int, bytes] = {}
        self._posted, self._is_closed = 0, False
        self._changed = asyncio.Event()

    async def post(self, item: bytes) -> None:
        self._items[self._posted] = item
        self._posted += 1
        self._changed.set()

    async def close(self) -> None:
        self._is_closed = True
        self._changed.set()

    async def wait_for(self, number: int) -> bool:
        """False if the stream ends before this item."""
        while number >= self._posted and not self._is_closed:
            self._changed.clear()
            await self._changed.wait()
        return number < self._posted

    async def read(self, number: int) -> bytes:
        return self._items[number]

    async def discard(self, number: int) -> None:
        del self._items[number]


class _Start:
    """Keeps `start` pickled until an actor knows its cores, and sends its models' files along."""

    def __init__(self, start: Callable[[], Any]) -> None:
        parcels: dict[int, _Parcel] = {}

        class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
            def persistent_id(self, value: object) -> int | None:
                if not isinstance(value, Model):
                    return None
                if id(value) not in parcels:
                    parcels[id(value)] = _Parcel.of(_origin(value, {}))
                return id(value)

        Pickler(file := io.BytesIO()).dump(start)
        self._pickled, self._parcels = file.getvalue(), parcels

    def __call__(self) -> Any:
        models = {key: parcel.load() for key, parcel in self._parcels.items()}

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, key: int) -> Model:
                return models[key]

        return Unpickler(io.BytesIO(self._pickled)).load()()


class _Worker:
    """What each actor runs."""

    def __init__(self, start: _Start, mailbox: Any) -> None:
        _keep_to_assigned_cores()
        self._start, self._mailbox = start, mailbox

    @cached_property
    def _function(self) -> Any:
        """Made for the first item, so that a failure to start is that item's outcome."""
        return self._start()

    def __call__(self, batch: dict[str, Any]) -> Any:
        import pyarrow as pa

        return pa.table({"outcome": [self._outcome(int(number)) for number in batch["number"]]})

    def _outcome(self, number: int) -> bytes:
        import ray

        item = pickle.loads(ray.get(self._mailbox.read.remote(number)))
        try:
            outcome = self._function(item), None
        except PlaitError as error:
            return bytes(cloudpickle.dumps((None, error)))
        return bytes(cloudpickle.dumps(outcome))
