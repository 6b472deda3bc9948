"""Inference past one machine, on Ray Data. Scheduling and retries are Ray's."""

from __future__ import annotations

import os
import pickle
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

import numpy as np

from plait.loading.model_source import ModelSource
from plait.model import Model, open_model, program_of
from plait.support.errors import BackendError, InputError, ModelError, UnsupportedError
from plait.support.files import leaves_folder
from plait.support.options import Options, whole
from plait.support.resources import grant_threads

if TYPE_CHECKING:
    import onnx
    import pyarrow as pa
    from ray import ObjectRef
    from ray.data import Dataset

__all__ = ["infer"]


@runtime_checkable
class TaskStage(Protocol):
    """What `stage` of a task in `plait.tasks` gives."""

    @property
    def columns(self) -> tuple[str, ...]: ...

    def results(self, batch: Mapping[str, Any]) -> dict[str, Any]: ...

    def arrow_types(self) -> dict[str, pa.DataType]: ...


def infer(
    dataset: Dataset,
    model: Model | TaskStage | str | os.PathLike[str] | bytes | onnx.ModelProto,
    *,
    batch_size: int = 128,
    actors: int | None = None,
    cores: int = 1,
    **options: Any,
) -> Dataset:
    """A lazy dataset in which the model's outputs replace the columns that are its inputs.

    Args:
        dataset: It has a column named after each input.
        model: A `Model`, or a source for `plait.load`. Each actor loads it once. Or a task's
            `stage`, whose results are added to all the columns.
        batch_size: The most rows in one call of the model.
        actors: By default, Ray adds actors while there is work for them and there are free CPUs.
        cores: The CPUs that each actor asks Ray for, which become its model's `threads`.
        options: Those of `plait.load`, for a source.
    """
    _require_ray()
    from ray.data import ActorPoolStrategy, Dataset

    if not isinstance(dataset, Dataset):
        raise InputError(f"dataset must be a ray.data.Dataset, found {type(dataset).__name__}")

    pool = ActorPoolStrategy(size=None if actors is None else whole("actors", actors))
    batch_size, cores = whole("batch_size", batch_size), whole("cores", cores)
    is_task = isinstance(model, TaskStage)
    if is_task and options:
        raise InputError(f"the task is already loaded: give {sorted(options)} to its constructor")
    cargo = pickle.dumps(model) if is_task else _Parcel.of(_origin(model, options))
    results: Dataset = dataset.map_batches(
        _TaskInference if is_task else _Inference,
        fn_constructor_args=(cargo,),
        batch_size=batch_size,
        batch_format="pyarrow",  # NumPy would change the types of the columns that pass through.
        compute=pool,
        num_cpus=cores,
    )
    return results


def _require_ray() -> None:
    try:
        import ray.data  # noqa: F401
    except ImportError as error:
        message = f'Ray Data is missing ({error}): run `pip install "ray[data]"`'
        raise BackendError(message) from None


def keep_to_assigned_cores() -> None:
    import ray

    actor: Any = ray.get_runtime_context()
    grant_threads(int(actor.get_assigned_resources()["CPU"]))


def _origin(model: Any, options: dict[str, Any]) -> ModelSource:
    if "threads" in options:
        raise InputError("on Ray, a model's threads are its actor's CPUs: pass cores instead")
    if not isinstance(model, Model):
        return ModelSource.of(model, Options.of(**options))
    if options:
        raise InputError(f"the model is already loaded: give {sorted(options)} to plait.load")
    program_of(model)  # It refuses one that is closed.
    _refuse_state(model)
    assert model._origin
    return model._origin


def _refuse_state(model: Model) -> None:
    if model.stateful:
        raise UnsupportedError(
            "a stateful model cannot run on Ray, which shares out, reorders and retries batches: "
            "call it in one process"
        )


@dataclass(frozen=True)
class _Parcel:
    """A model on its way to the actors. Unlike a `Model`, it does not load when it is unpickled."""

    origin: ModelSource
    # Copies in Ray's object store, for the machines that lack the model's local files.
    files: dict[str, ObjectRef[bytes]]

    @staticmethod
    def of(origin: ModelSource) -> _Parcel:
        import ray

        path = origin.source
        if origin.address or not isinstance(path, Path):
            return _Parcel(origin, {})
        if not origin.identity.digest:
            origin.read()  # It says what is wrong with the file.
        origin.check_unchanged()
        names = [path.name, *origin.identity.locations]
        for name in names:
            if leaves_folder(name):
                raise ModelError(f"the external data {name!r} lies outside the model's folder")
        return _Parcel(origin, {name: ray.put((path.parent / name).read_bytes()) for name in names})

    def load(self) -> Model:
        origin = self.origin.elsewhere()
        if self.files:
            try:
                origin.check_unchanged()
            except ModelError:
                origin = replace(origin, source=self._copies_folder() / origin.source.name)
        return open_model(origin)

    def _copies_folder(self) -> Path:
        import ray

        for name, content in self.files.items():
            path = Path(self._scratch.name, name)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(ray.get(content))
        return Path(self._scratch.name)

    @cached_property
    def _scratch(self) -> TemporaryDirectory[str]:
        """It lasts as long as the parcel, since a model may read its files again."""
        return TemporaryDirectory(prefix="plait-model-")


class _Inference:
    """What each actor runs."""

    def __init__(self, parcel: _Parcel) -> None:
        keep_to_assigned_cores()
        self._parcel = parcel

    @cached_property
    def _model(self) -> Model:
        """Loaded by the first call: Ray reports an error in a constructor as the actor's death."""
        model = self._parcel.load()
        _refuse_state(model)
        _check_rows_come_first(model)
        return model

    def __call__(self, batch: pa.Table) -> pa.Table:
        _raise_original_errors()
        feeds = {
            spec.name: _feed(batch, spec.name)
            for spec in self._model.inputs
            if spec.name in batch.column_names or not spec.optional
        }
        kept = [name for name in batch.column_names if name not in feeds]
        outputs = self._model.run(feeds)
        for name, output in outputs.items():
            shape = (len(output),) if isinstance(output, list) else np.shape(output)
            if shape[:1] != (len(batch),):
                raise UnsupportedError(
                    f"output {name!r} must have a row for each input row, "
                    f"but has the shape {shape} for {len(batch)} rows"
                )
        return _with_columns(batch.select(kept), outputs, {})


class _TaskInference:
    """The stage comes pickled, since it loads its model as it is unpickled."""

    def __init__(self, pickled: bytes) -> None:
        keep_to_assigned_cores()
        self._pickled = pickled

    @cached_property
    def _stage(self) -> TaskStage:
        stage: TaskStage = pickle.loads(self._pickled)
        return stage

    def __call__(self, batch: pa.Table) -> pa.Table:
        from ray.data.block import BlockAccessor

        _raise_original_errors()
        read, block = self._stage.columns, BlockAccessor.for_block(batch)
        columns = {name: name in read and block.to_numpy(name) for name in batch.column_names}
        return _with_columns(batch, self._stage.results(columns), self._stage.arrow_types())


def _raise_original_errors() -> None:
    """Otherwise `except PlaitError` would not catch what an actor raises."""
    from ray.data import DataContext

    # Each call brings a copy of the context, so the caller's own is left alone.
    DataContext.get_current().raise_original_map_exception = True


def _with_columns(
    table: pa.Table, outputs: Mapping[str, Any], types: Mapping[str, pa.DataType]
) -> pa.Table:
    """Ray infers the `types` that are not given, for each block anew."""
    import pyarrow as pa
    from ray.data.block import BlockAccessor

    untyped = {name: output for name, output in outputs.items() if name not in types}
    columns = BlockAccessor.for_block(BlockAccessor.batch_to_block(untyped)).to_arrow()
    for name, output in outputs.items():
        if name in table.column_names:
            raise InputError(f"output {name!r} would overwrite a column: rename or drop that")
        column = pa.array(output, types[name]) if name in types else columns[name]
        table = table.append_column(name, column)
    return table


def _check_rows_come_first(model: Model) -> None:
    """Shapes alone would miss an axis that only happens to be as long as the batch."""
    batching = program_of(model).interface.batching
    if isinstance(batching, str):
        return
    specs, axes = model.inputs + model.outputs, batching.inputs + batching.outputs
    for spec, axis in zip(specs, axes, strict=True):
        if axis != 0 and not spec.optional:
            found = "has no batch axis" if axis is None else f"has its batch on axis {axis}"
            raise UnsupportedError(
                f"{spec.name!r} must have a row for each input row along axis 0, but {found}"
            )


def _feed(batch: pa.Table, name: str) -> Any:
    from ray.data.block import BlockAccessor

    if name not in batch.column_names:
        raise InputError(f"input {name!r} has no column; the dataset has {batch.column_names}")
    if _has_nulls(batch[name]):
        raise InputError(f"column {name!r} has missing values")
    column: Any = BlockAccessor.for_block(batch).to_numpy(name)
    return _stacked(column, name)


def _has_nulls(column: pa.ChunkedArray) -> bool:
    """At any depth, since a null within a list would reach the model as NaN."""
    import pyarrow as pa
    from pyarrow import compute

    is_nested = isinstance(column.type, pa.ListType | pa.LargeListType | pa.FixedSizeListType)
    return bool(column.null_count) or (is_nested and _has_nulls(compute.list_flatten(column)))


def _stacked(rows: Any, name: str) -> Any:
    """Arrow's lists arrive as arrays of arrays."""
    if rows.dtype != object or not len(rows) or not isinstance(rows[0], np.ndarray):
        return rows
    arrays = [_stacked(np.asarray(row), name) for row in rows]
    if len(shapes := sorted({array.shape for array in arrays})) > 1:
        raise InputError(
            f"the rows of column {name!r} must have one shape, found {shapes[0]} and {shapes[-1]}: "
            "pad them, or pass batch_size=1"
        )
    return np.stack(arrays)
