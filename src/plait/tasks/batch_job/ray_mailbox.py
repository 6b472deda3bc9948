"""Feeds Ray Data from an iterator in this process, which it cannot read by itself.

The items wait in a mailbox, and the dataset is the stream of their numbers, any part of which Ray
can run again after a failure.
"""

from __future__ import annotations

import asyncio
from collections.abc import Iterator
from itertools import count
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ray.data import Dataset


def open_mailbox() -> Any:
    """The handle of an actor on this machine, so that no other's failure can lose the items."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    return ray.remote(_Mailbox).options(num_cpus=0, scheduling_strategy=here).remote()


def posted_numbers(mailbox: Any) -> Dataset:
    """A row with the `number` of each item, in order, as soon as the item is posted."""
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
    numbered: Dataset = seed.map_batches(numbers, batch_size=None, num_cpus=0)
    return numbered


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
