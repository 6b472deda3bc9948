"""Runs a model on tensors, in one call: nothing proves that their rows are independent."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from plait.cli.inference.batches import MASK
from plait.cli.inference.labels import Ranking
from plait.cli.inference.pooling import Finish, find_token_axes
from plait.cli.inference.table import Column, Ragged, Table
from plait.cli.messages import progress
from plait.cli.specs import RankedSpec, as_found, require_tensors
from plait.errors import InputError
from plait.ir import Array
from plait.model import Model
from plait.runtime.inputs import format_shape


def infer_tensors(
    model: Model, feeds: Mapping[str, Array], finish: Finish, ranking: Ranking | None, trim: bool
) -> Table:
    """With `trim`, outputs that run over tokens lose the positions that the mask hides."""
    mask = feeds[MASK] != 0 if MASK in feeds else None
    require_tensors(model.outputs, "output")
    with progress(1, "batch"):
        outputs = model.run(feeds)
    specs = [as_found(spec, "output", outputs[spec.name]) for spec in model.outputs]
    token_axes = _token_axes(model, specs, finish)
    treatments = finish.treatments(specs, token_axes)

    columns: dict[str, Column] = {}
    identifiers: dict[str, Column] = {}
    for name, output in outputs.items():
        treatment = treatments[name]
        kept = np.ones(output.shape[:2], bool) if mask is None else mask
        fits = all((len(output), output.shape[axis]) == kept.shape for axis in token_axes[name])
        if treatment.pool and not fits:
            raise InputError(
                f"cannot pool output {name!r} of shape {format_shape(output.shape)} "
                f"under an {MASK} of shape {format_shape(kept.shape)}"
            )
        columns[name] = result = treatment.apply(output, kept)
        if trim and mask is not None and treatment.token_axes and fits and len(result):
            columns[name] = Ragged(treatment.without_padding(result, kept))
            identifiers["tokens"] = kept.sum(axis=1)

    if ranking:
        best = ranking.best(columns)
        rows = len(best["labels"])
        return Table(rows, {"row": np.arange(rows)}, {**best})

    first_axes = {output.shape[:1] for output in outputs.values()}
    if len(first_axes) > 1 or () in first_axes:
        return Table(None, {}, columns)
    ((rows,),) = first_axes
    return Table(rows, {"row": np.arange(rows), **identifiers}, columns)


def _token_axes(
    model: Model, outputs: Sequence[RankedSpec], finish: Finish
) -> dict[str, tuple[int, ...]]:
    mask = next((spec.shape for spec in model.inputs if spec.name == MASK), None)
    if mask is None or len(mask) != 2:
        return finish.presumed_token_axes(outputs)
    fixed = mask[1] if isinstance(mask[1], int) else None
    return {spec.name: find_token_axes(spec, fixed) for spec in outputs}
