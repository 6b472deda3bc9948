"""Tensors in and tensors out. Requests are merged and split along the batch, where it is proven."""

from __future__ import annotations

import asyncio
import itertools
import math
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from plait.ir import BOX, Array, Batching, Sizes, dims
from plait.loading.tensor_specs import ranked
from plait.model import Model, program_of
from plait.runtime.inputs import TensorSpec
from plait.runtime.interface import NeedsVariant, Shapes
from plait.runtime.lru import Lru
from plait.runtime.program import shapes_of
from plait.serve.metrics import ModelMetrics
from plait.serve.scheduling.batch_queue import BatchQueue, Cancelled, Part, Work
from plait.serve.scheduling.memory import Claim
from plait.serve.scheduling.scheduler import Scheduler
from plait.serve.services.sequences import Held, SequenceControl, Sequences
from plait.support.call_context import CallContext
from plait.support.errors import InputError, UnsupportedError
from plait.tasks.batch_runner import BATCH_BYTES
from plait.tools.sample_inputs import complete_shapes

Tensors = dict[str, Any]

# Converting so many bytes takes less time than handing them to a thread.
_SMALL = 1 << 20
# Of one request, whatever the pace. Before that is measured, each row would be one.
_MOST_PARTS = 1024


class TensorService:
    def __init__(
        self, model: Model, scheduler: Scheduler, metrics: ModelMetrics, warms_up: bool
    ) -> None:
        self.model, self._interface = model, program_of(model).interface
        batching = self._interface.batching
        self._axes: dict[str, int | None] = {}
        self._output_axes: dict[str, int | None] = {}
        if isinstance(batching, Batching):
            self._axes = dict(zip((x.name for x in model.inputs), batching.inputs, strict=True))
            names = (x.name for x in model.outputs)
            self._output_axes = dict(zip(names, batching.outputs, strict=True))
        self.fixed_batch = batching.fixed if isinstance(batching, Batching) else None
        self.queue = BatchQueue(scheduler, metrics, model, 1, BATCH_BYTES)
        self._sequences = Sequences(self._interface.first_state, scheduler.limits)
        self._result_bytes: Lru[Shapes, list[int]] = Lru()
        if warms_up:
            self._warm_up()

    def batch_axis(self, name: str, is_output: bool) -> int | None:
        return (self._output_axes if is_output else self._axes).get(name)

    async def infer(
        self,
        feeds: Tensors,
        outputs: Sequence[str],
        sequence: SequenceControl | None,
        claim: Claim,
        expansion: int = 1,
    ) -> Tensors:
        """`expansion` is how many times its size a result takes once it is written out."""
        names = tuple(dict.fromkeys(outputs)) or tuple(x.name for x in self.model.outputs)
        if self.model.stateful != (sequence is not None):
            raise InputError(
                "the model keeps state between calls: give each request a sequence_id"
                if self.model.stateful
                else "the model keeps no state, so it takes no sequence_id"
            )
        if sequence is None:
            return await self._results(feeds, names, None, claim, expansion)
        async with self._sequences.turn(sequence) as held:
            return await self._results(feeds, names, held, claim, expansion)

    async def _results(
        self,
        feeds: Tensors,
        names: tuple[str, ...],
        held: Held | None,
        claim: Claim,
        expansion: int,
    ) -> Tensors:
        prepare, given = partial(self._work, feeds, names), _bytes(feeds)
        work, expected = prepare() if given < _SMALL else await asyncio.to_thread(prepare)
        claim.add(given + (1 + expansion) * expected)
        if held:
            step = Work(work.parts, partial(self._advance, held.state))
            ((everything, held.state),) = await self.queue.submit(step)
            results = {name: everything[name] for name in names}
        else:
            results = _joined(await self.queue.submit(work), self._output_axes)
        claim.add((1 + expansion) * max(_bytes(results) - expected, 0))
        return results

    def _work(self, feeds: Tensors, outputs: tuple[str, ...]) -> tuple[Work[Tensors], int]:
        """With the bytes of the results, as far as the shapes decide those."""
        interface, compute = self._interface, partial(self._compute, outputs)
        positions, rows = interface.positions(outputs), None
        try:
            inputs = interface.read(feeds)
            sizes = self._result_bytes.get(shapes := shapes_of(inputs), self._known_bytes)
        except NeedsVariant:
            results = 0
        else:
            feeds = {spec.name: x for spec, x in zip(interface.inputs, inputs, strict=False)}
            results, rows = sum(sizes[each] for each in positions), interface.rows(shapes)
        total = max(_bytes(feeds) + results, rows or 1)
        if not rows or not all(isinstance(x, np.ndarray) for x in feeds.values()):
            return Work([Part(feeds, total, 1)], compute), results
        unit = self.fixed_batch or 1  # A fixed batch is paid for whole.
        step = max(max(self.queue.turn_size * rows // total, rows // _MOST_PARTS) // unit, 1) * unit
        spans = [range(rows)[start : start + step] for start in range(0, rows, step)]
        parts = [Part(_rows(feeds, self._axes, x), total * len(x) // rows, len(x)) for x in spans]
        return Work(parts, compute, (outputs, *map(self._form, feeds.items()))), results

    def _form(self, feed: tuple[str, Array]) -> Hashable:
        """What merged requests have in common: all but the batch, or without one the values."""
        (name, x), axis = feed, self._axes[feed[0]]
        if axis is None:
            return x.dtype, x.shape, tuple(x.flat) if x.dtype.hasobject else x.tobytes()
        return name, x.dtype, x.shape[:axis], x.shape[axis + 1 :]

    def _known_bytes(self, shapes: Shapes) -> list[int]:
        """Of each result, or zero if data decides. It refuses shapes that the model would."""
        interface, rows = self._interface, self._interface.rows(shapes)
        interface.check(shapes)
        is_scaled = self.fixed_batch and rows is not None
        symbols = interface.symbols(shapes, self.fixed_batch if is_scaled else None)
        scale = (rows or 0) / self.fixed_batch if self.fixed_batch else 1
        return [
            int(scale * math.prod(Sizes(symbols).shape(x.shape))) * x.dtype.itemsize
            if x != BOX and all(dims.symbols(each) <= symbols.keys() for each in x.shape)
            else 0
            for x in interface.result_types
        ]

    def _compute(
        self, outputs: tuple[str, ...], model: Model, parts: Sequence[Tensors], cancelled: Cancelled
    ) -> list[Tensors]:
        # Asking for fewer outputs would let each request compile a program of its own.
        everything = model.run(_joined(parts, self._axes), cancelled=cancelled)
        results = {name: everything[name] for name in outputs}
        if len(parts) == 1:
            return [results]
        name, axis = next((name, axis) for name, axis in self._axes.items() if axis is not None)
        ends = np.cumsum([0, *(part[name].shape[axis] for part in parts)]).tolist()
        for name, x in results.items():
            # `batch_axes` is a promise, and a false one must not hand out another's rows.
            if (own := self._output_axes[name]) is not None and _length(x, own) != ends[-1]:
                raise InputError(f"output {name!r} lacks a row for each of the inputs' rows")
        return [_rows(results, self._output_axes, x) for x in map(range, ends, ends[1:])]

    def _advance(
        self, state: Sequence[Array], model: Model, parts: Sequence[Tensors], cancelled: Cancelled
    ) -> list[tuple[Tensors, Sequence[Array]]]:
        results = program_of(model).run(parts[0], CallContext(cancelled=cancelled), state)
        names = [spec.name for spec in self.model.outputs]
        return [(dict(zip(names, results, strict=False)), results[len(names) :])]

    def _warm_up(self) -> None:
        """On the first guess that the model takes. If it takes none, being compiled has to do."""
        for size, value in itertools.product((0, 32), (1, 0)):
            with suppress(InputError, UnsupportedError):
                feeds = _guessed(self.model.inputs, size, value)
                self.model.warmup(feeds)
                work, _ = self._work(feeds, tuple(x.name for x in self.model.outputs))
                if self.model.stateful:
                    work = Work(work.parts, partial(self._advance, self._interface.first_state))
                self.queue.warm_up(work)
                return


def _guessed(inputs: Sequence[TensorSpec], size: int, value: int) -> Tensors:
    """With the sizes that are usual for tokens and images, or else `size` past the first axis."""
    specs = [ranked(spec, "input") for spec in inputs if not spec.optional]
    given = {
        spec.name: tuple(
            n if isinstance(n, int) else size if i else 1 for i, n in enumerate(spec.shape)
        )
        for spec in specs
        if size
    }
    shapes = complete_shapes(specs, given)
    return {
        x.name: np.full(shapes[x.name], "a" if x.dtype.hasobject else value, x.dtype) for x in specs
    }


def _bytes(tensors: Tensors) -> int:
    arrays = (x for x in tensors.values() if isinstance(x, np.ndarray))
    return sum(x.nbytes + (sum(map(len, x.flat)) if x.dtype.hasobject else 0) for x in arrays)


def _length(x: Any, axis: int) -> int | None:
    """A sequence, such as a classifier's dicts, has an element for each row."""
    return len(x) if isinstance(x, list) else next(iter(np.shape(x)[axis:]), None)


def _rows(tensors: Tensors, axes: Mapping[str, int | None], span: range) -> Tensors:
    def cut(x: Any, axis: int | None) -> Any:
        own = slice(span.start, span.stop)
        return x if axis is None else x[(*[slice(None)] * axis, own) if axis else own]

    return {name: cut(x, axes[name]) for name, x in tensors.items()}


def _joined(parts: Sequence[Tensors], axes: Mapping[str, int | None]) -> Tensors:
    def join(name: str, first: Any) -> Any:
        if (axis := axes[name]) is None:
            return first
        if isinstance(first, list):
            return [row for part in parts for row in part[name]]
        return np.concatenate([part[name] for part in parts], axis)

    return parts[0] if len(parts) == 1 else {name: join(name, x) for name, x in parts[0].items()}
