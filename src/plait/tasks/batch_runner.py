"""What is done with each batch, here or in a Ray actor: the model's call, and a result per row."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from plait.ir import Array
from plait.loading.tensor_specs import RankedSpec, as_found
from plait.model import Model
from plait.runtime.inputs import format_shape
from plait.support.errors import BackendError, InputError
from plait.tasks.postprocessing.outputs import Treatment
from plait.tasks.reporting import counted
from plait.tasks.rows import Columns, Example, Result

# The most that the inputs and outputs of a batch take, unless one row needs more.
BATCH_BYTES = 64 << 20

# The inputs of a call, and for text, which of their positions hold tokens.
Feeds = tuple[dict[str, Array], Array | None]


class Readout(Protocol):
    """Makes a task's results of a batch's outputs."""

    @property
    def row_bytes(self) -> int:
        """About the most that one row's results take."""

    def read(self, outputs: Columns, batch: Sequence[Example]) -> Columns: ...


@dataclass(frozen=True)
class BatchRunner:
    """It pickles. `unit` is the word for a row, and `advice` is for one that the model refuses."""

    collate: Callable[[Sequence[Any]], Feeds]
    outputs: Sequence[RankedSpec]
    token_axes: Mapping[str, tuple[int, ...]]
    treatments: Mapping[str, Treatment]
    readout: Readout | None
    unit: str
    advice: str

    def run(
        self, model: Model, batch: Sequence[Example], cancelled: Callable[[], bool] | None = None
    ) -> list[Result]:
        """A batch holds either good rows or failed ones."""
        rows, values = zip(*batch, strict=True)
        if rows[0].error:
            return [(row, {}) for row in rows]
        feeds, mask = self.collate(values)
        try:
            outputs = model.run(feeds, cancelled=cancelled)
        except (InputError, BackendError) as error:
            if isinstance(error, BackendError) and not str(error).startswith("out of memory"):
                raise
            if len(batch) > 1:
                # One at a time, so that only the rows at fault are blamed.
                return [x for example in batch for x in self.run(model, [example], cancelled)]
            return [(rows[0].failed(f"is refused by the model: {error}; {self.advice}"), {})]
        columns = self._split(outputs, len(next(iter(feeds.values()))), mask)
        columns = self.readout.read(columns, batch) if self.readout else columns
        return [
            (row, {name: np.asarray(column[position]) for name, column in columns.items()})
            for position, row in enumerate(rows)
        ]

    def _split(self, outputs: Mapping[str, Array], size: int, mask: Array | None) -> Columns:
        columns: dict[str, Array | list[Array]] = {}
        for spec in self.outputs:
            output, treatment = outputs[spec.name], self.treatments[spec.name]
            self._check_shape(spec, output, size, mask)
            kept = np.ones(output.shape[:2], bool) if mask is None else mask
            treated = treatment.apply(output, kept)
            columns[spec.name] = (
                treatment.without_padding(treated, kept) if treatment.token_axes else treated
            )
        return columns

    def _check_shape(self, spec: RankedSpec, output: Array, size: int, mask: Array | None) -> None:
        as_declared = len(as_found(spec, "output", output).shape) == len(spec.shape)
        fits = as_declared and output.shape[:1] == (size,)
        batch = counted(size, self.unit)
        if mask is not None:
            length = mask.shape[1]
            fits = fits and all(output.shape[a] == length for a in self.token_axes[spec.name])
            batch += f" of {counted(length, 'token')}"
        if not fits:
            raise InputError(
                f"output {spec.name!r} has the shape {format_shape(output.shape)} for {batch}, "
                f"so cannot be split by {self.unit}"
            )
