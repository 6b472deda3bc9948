"""A program that works on an accelerator, and takes and gives tensors that lie there."""

from __future__ import annotations

import gc
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from plait.backends.accelerator import REPLICA, Accelerator, DeviceFull, Resident, on_host
from plait.ir import Array, Batching, DType
from plait.runtime.batching.shard_sizes import Cut, Sharding
from plait.runtime.batching.shards import Shards
from plait.runtime.interface import Interface
from plait.runtime.program import Program, shapes_of
from plait.runtime.sizes import Symbols
from plait.runtime.vm.routine import Runnable
from plait.runtime.vm.steps import RESIDENT
from plait.support.call_context import CallContext
from plait.support.errors import InputError, reporting_memory
from plait.support.options import Options


class _Rota:
    """Gives each shard the replica that has the fewest under way."""

    def __init__(self) -> None:
        self._busy: list[int] = []
        self._choosing = threading.Lock()

    def recipe(self) -> Sequence[object]:
        return (_Rota,)

    @contextmanager
    def turn(self, among: Sequence[int]) -> Iterator[None]:
        with self._choosing:
            self._busy.append(replica := min(among, key=self._busy.count))
        token = REPLICA.set(replica)
        try:
            yield
        finally:
            REPLICA.reset(token)
            self._busy.remove(replica)


class Offloaded(Program):
    calls_directly = False

    def __init__(
        self,
        interface: Interface,
        routine: Runnable,
        sharding: Sharding,
        options: Options,
        accelerator: Accelerator,
    ) -> None:
        super().__init__(interface, routine, sharding, options)
        self._accelerator, self._rota = accelerator, _Rota()

    def warm_up(self, feeds: Mapping[str, Any], state: Sequence[Array] = ()) -> None:
        self.run(feeds, state=state)  # It finds the shards that fit.
        with reporting_memory():
            inputs = self._read(feeds, state)
            way = self._ways.get(shapes_of(inputs), self._first_way)
            for replica in self._replicas(inputs):
                with self._rota.turn([replica]):
                    self._warm_up(way, inputs)

    def buffer(self, shape: tuple[int, ...], dtype: DType) -> Array:
        return self._accelerator.buffer(shape, dtype)

    def _read(self, feeds: Mapping[str, Any], state: Sequence[Array] = ()) -> list[Any]:
        if isinstance(feeds, Mapping):
            feeds = {name: self._accelerator.adopt(name, x) or x for name, x in feeds.items()}
        return self.interface.read(feeds, state)

    def _run(self, inputs: list[Any], context: CallContext) -> list[Any]:
        while True:
            try:
                return (self._run_resident if _any(inputs) else super()._run)(inputs, context)
            except DeviceFull:
                if not self._halve(inputs):
                    raise
            gc.collect()  # The error's frames hold tensors, in a cycle.

    def _run_resident(self, inputs: list[Any], context: CallContext) -> list[Any]:
        device, named = self._accelerator, len(self.interface.outputs)
        with self._rota.turn(self._replicas(inputs)):
            way = self._ways.get(shapes_of(inputs), self._first_way)
            if isinstance(way, Shards):
                results = way.run(self._call, inputs, context, self._allocate)
            else:
                results = self._call(inputs, way.copy(), context)
            taken = list(inputs)
            for result in results[:named]:
                taken.append(_distinct(result, taken))
            given = taken[len(inputs) :]
            outputs = [device.hand_over(x) if isinstance(x, Resident) else x for x in given]
            return outputs + [np.array(on_host(x)) for x in results[named:]]

    def _call(
        self,
        inputs: Sequence[Any],
        symbols: Symbols,
        context: CallContext,
        into: Sequence[Array | None] = (),
    ) -> list[Any]:
        with self._rota.turn(self._replicas(inputs)):
            if not _any(inputs):
                return super()._call(inputs, symbols, context, into)
            symbols[RESIDENT] = True
            results = super()._call(inputs, symbols, context, into)
            return [self._accelerator.upload(x) if self._could_rise(x) else x for x in results]

    def _laid_out(self, inputs: Sequence[Any]) -> list[Any]:
        uploaded = self.routine.uploaded
        return super()._laid_out([x if i in uploaded else on_host(x) for i, x in enumerate(inputs)])

    def _allocate(self, shape: tuple[int, ...], dtype: DType) -> Any:
        fits = self._accelerator.holds(dtype)
        return self._accelerator.allocate(shape, dtype) if fits else np.empty(shape, dtype)

    def _could_rise(self, result: Any) -> bool:
        return isinstance(result, np.ndarray) and self._accelerator.holds(result.dtype)

    def _replicas(self, inputs: Sequence[Any]) -> Sequence[int]:
        """Those that can take these inputs."""
        homes = sorted({x.replica for x in inputs if isinstance(x, Resident)})
        if len(homes) > 1:
            raise InputError(f"the inputs lie on {len(homes)} devices: move them to one")
        return homes or range(self._accelerator.replicas)

    def _halve(self, inputs: Sequence[Any]) -> bool:
        """Cut such calls into smaller shards from now on, if there are any."""
        batching, shapes = self.interface.batching, shapes_of(inputs)
        way, rows = self._ways.get(shapes, self._first_way), self.interface.rows(shapes)
        if not isinstance(batching, Batching) or rows is None:
            return False
        cut = way.cut if isinstance(way, Shards) else Cut(rows)
        size = min(cut.size, rows)
        if size > 1 and not batching.fixed:
            cut = cut._replace(size=size // 2)
        elif cut.lanes > 1:
            cut = cut._replace(lanes=1)
        else:
            return False
        self._ways.put(shapes, Shards(self.interface, shapes, rows, cut, self._options.threads))
        return True


def _any(inputs: Sequence[Any]) -> bool:
    return any(isinstance(x, Resident) for x in inputs)


def _distinct(result: Any, taken: Sequence[Any]) -> Any:
    """A copy, if it is an input or an earlier result."""
    if not isinstance(result, Resident) or not any(result is other for other in taken):
        return result
    copy = result.beside(result.shape)
    copy[...] = result
    return copy
