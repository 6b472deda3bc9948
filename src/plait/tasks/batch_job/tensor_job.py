"""Runs a model on tensors: in parts where their rows are independent, or else in one call."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from pathlib import Path

import numpy as np

from plait.ir import Array, Batching
from plait.loading.npy_files import StoredArray
from plait.loading.tensor_specs import RankedSpec, as_found, require_tensors
from plait.model import Model
from plait.runtime.inputs import as_input, format_shape
from plait.support.errors import InputError
from plait.support.limits import require_memory
from plait.tasks.batch_job.table import Column, Ragged, Table
from plait.tasks.memory_footprint import interface_for, output_bytes, shapes_in_order
from plait.tasks.postprocessing.outputs import Postprocessing, Treatment, find_token_axes
from plait.tasks.postprocessing.top_k import Ranking
from plait.tasks.reporting import Reporter
from plait.tasks.text.batching import MASK

# The most that the inputs and outputs of a part take, unless one row needs more.
PART_BYTES = 16 << 20
# What a row costs beside its tensors, on its way into the output.
_ROW_BYTES = 64


class TensorJob:
    """With `trim`, outputs that run over tokens lose the positions that the mask hides."""

    def __init__(
        self,
        model: Model,
        arrays: Mapping[str, StoredArray],
        finish: Postprocessing,
        ranking: Ranking | None,
        trim: bool,
    ) -> None:
        require_tensors(model.outputs, "output")
        shapes = {name: array.shape for name, array in arrays.items()}
        self._model, self._arrays, self._interface = model, arrays, interface_for(model, shapes)
        self._finish, self._ranking, self._trim = finish, ranking, trim
        self._shapes = shapes_in_order(self._interface, shapes)
        self._plan: tuple[dict[str, tuple[int, ...]], dict[str, Treatment]] | None = None
        self.rows: int | None = None  # Of the tables so far.

        self._axes: dict[str, int] = {}
        if isinstance(axes := self._batch_axes(), str):
            self.parts = [range(1)]
            need = f"the model needs all its input in one call, since {axes}"
            require_memory(self._call_bytes(arrays), f"{need}; with its outputs, that")
        else:
            self._axes = axes
            self.parts = self._divided()

    def tables(self, scratch: Path, reporter: Reporter) -> Iterator[Table]:
        specs = {spec.name: spec for spec in self._model.inputs}
        whole = {
            name: as_input(specs[name], array.read())
            for name, array in self._arrays.items()
            if name not in self._axes
        }
        row_shapes: dict[str, tuple[int, ...]] = {}
        with reporter.progress(self.parts[-1].stop, "rows" if self._axes else "batch") as advance:
            for part in self.parts:
                feeds = whole | {
                    name: as_input(specs[name], self._arrays[name].read_rows(axis, part, scratch))
                    for name, axis in self._axes.items()
                }
                outputs = self._model.run(feeds)
                table = self._table(outputs, feeds.get(MASK), part.start)
                for name, output in outputs.items():
                    if row_shapes.setdefault(name, output.shape[1:]) != output.shape[1:]:
                        raise InputError(f"the rows of output {name!r} differ in shape")
                self.rows = None if table.rows is None else part.start + table.rows
                advance(len(part))
                yield table

    def _batch_axes(self) -> dict[str, int] | str:
        """Those of the inputs that have one, or why there must be one call."""
        batching, specs = self._interface.batching, self._interface.inputs
        if not isinstance(batching, Batching):
            return f"{batching} (if its rows are independent, say so with `batch_axes=`)"
        if not self._interface.rows(self._shapes):
            return "the inputs share no batch"
        axes = {spec.name: axis for spec, axis in zip(specs, batching.inputs, strict=True)}
        if any(axis != 0 for axis in (*batching.outputs, axes.get(MASK, 0))):
            return f"the batch is not the first axis of every output and of any {MASK}"
        return {name: axis for name, axis in axes.items() if axis is not None}

    def _call_bytes(self, inputs: Iterable[str]) -> int:
        """Of these inputs and of every output, with all their rows."""
        return sum(map(self._input_bytes, inputs)) + output_bytes(self._interface, self._shapes)

    def _divided(self) -> list[range]:
        """Parts of about one size, so that no last one is too small for the model."""
        batching, rows = self._interface.batching, self._interface.rows(self._shapes)
        assert isinstance(batching, Batching) and rows
        size = self._call_bytes(self._axes)
        shared = sum(map(self._input_bytes, self._arrays.keys() - self._axes.keys()))
        step = batching.fixed or 1
        require_memory(shared + size * step // rows, "one row's inputs and outputs")
        steps = -(-rows // step)
        size += rows * (_ROW_BYTES + (self._ranking.row_bytes if self._ranking else 0))
        count = min(-(-size // PART_BYTES), steps)
        ends = (min(steps * number // count * step, rows) for number in range(count + 1))
        return [range(start, end) for start, end in pairwise(ends)]

    def _input_bytes(self, name: str) -> int:
        """As it is stored, and again as the model takes it, if that is another type."""
        array = self._arrays[name]
        dtype = next(spec.dtype for spec in self._model.inputs if spec.name == name)
        if dtype is None or dtype == array.dtype:
            return array.nbytes
        return array.nbytes + array.nbytes // max(array.dtype.itemsize, 1) * dtype.itemsize

    def _table(self, outputs: Mapping[str, Array], given_mask: Array | None, first: int) -> Table:
        mask = None if given_mask is None else given_mask != 0
        specs = [as_found(spec, "output", outputs[spec.name]) for spec in self._model.outputs]
        if self._plan is None:
            axes = _token_axes(self._model, specs, self._finish)
            self._plan = axes, self._finish.treatments(specs, axes)
        token_axes, treatments = self._plan

        columns: dict[str, Column] = {}
        identifiers: dict[str, Column] = {}
        for name, output in outputs.items():
            treatment = treatments[name]
            kept = np.broadcast_to(True, output.shape[:2]) if mask is None else mask
            fits = all((len(output), output.shape[axis]) == kept.shape for axis in token_axes[name])
            if treatment.modes and not fits:
                raise InputError(
                    f"cannot pool output {name!r} of shape {format_shape(output.shape)} "
                    f"under an {MASK} of shape {format_shape(kept.shape)}"
                )
            columns[name] = result = treatment.apply(output, kept)
            if self._trim and mask is not None and treatment.token_axes and fits and len(result):
                columns[name] = Ragged(treatment.without_padding(result, kept))
                identifiers["tokens"] = kept.sum(axis=1)

        if self._ranking:
            best = self._ranking.read(columns)
            rows = len(best["labels"])
            return Table(rows, {"row": np.arange(first, first + rows)}, {**best})

        first_axes = {output.shape[:1] for output in outputs.values()}
        if len(first_axes) > 1 or () in first_axes:
            return Table(None, {}, columns)
        ((rows,),) = first_axes
        identifiers = {"row": np.arange(first, first + rows), **identifiers}
        varying = [name for name, column in columns.items() if isinstance(column, Ragged)]
        return Table(rows, identifiers, columns, varying=varying)


def _token_axes(
    model: Model, outputs: Sequence[RankedSpec], finish: Postprocessing
) -> dict[str, tuple[int, ...]]:
    mask = next((spec.shape for spec in model.inputs if spec.name == MASK), None)
    if mask is None or len(mask) != 2:
        return finish.presumed_token_axes(outputs)
    fixed = mask[1] if isinstance(mask[1], int) else None
    return {spec.name: find_token_axes(spec, fixed) for spec in outputs}
