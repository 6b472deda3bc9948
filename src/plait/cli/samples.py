"""Joins the readers of `plait run` to `plait quantize`, since tasks and tools import no other."""

from __future__ import annotations

import random
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import TypeVar

import xxhash

from plait.ir import Array, Batching
from plait.loading import npy_files
from plait.loading.model_files import ModelFiles, Subfolder, find_file, read_json
from plait.loading.tensor_specs import require_tensors
from plait.model import Model
from plait.runtime.inputs import as_input
from plait.support.errors import InputError
from plait.tasks.batch_job.input_files import Inputs, Kind
from plait.tasks.batch_job.kept import KeptColumns
from plait.tasks.batch_job.readers import Reader
from plait.tasks.batch_runner import BatchRunner
from plait.tasks.memory_footprint import interface_of, shapes_in_order
from plait.tasks.postprocessing.embedding_head import transformer_places
from plait.tasks.postprocessing.entities import Entities
from plait.tasks.postprocessing.top_k import Ranking, Scores
from plait.tasks.postprocessing.vectors import Embedding, vector_output
from plait.tasks.reporting import counted, logger
from plait.tasks.rows import Example, Row
from plait.tasks.task_model import TaskModel

T = TypeVar("T")

_SIDE_FILES = (
    *("config.json", "preprocessor_config.json", "modules.json", "sentence_bert_config.json"),
    *("config_sentence_transformers.json", "tokenizer.json", "tokenizer_config.json"),
    *("special_tokens_map.json", "added_tokens.json", "vocab.txt", "vocab.json", "merges.txt"),
)
_TIMED_ROWS = 8


@dataclass(frozen=True)
class RowSamples:
    """Texts or images. Only the `compared` outputs reach the user."""

    step: BatchRunner
    examples: list[Example]
    typical: list[Example]
    compared: list[str]
    classifiers: Mapping[str, str]
    rows: int = 1

    def __len__(self) -> int:
        return len(self.examples)

    def feeds(self, number: int) -> Mapping[str, Array]:
        return self.step.collate([self.examples[number][1]])[0]

    def results(self, model: Model, number: int) -> Mapping[str, Array]:
        ((row, outputs),) = self.step.run(model, [self.examples[number]])
        if row.error:
            raise InputError(row.error)
        return {name: outputs[name] for name in self.compared}

    def batch(self) -> Mapping[str, Array]:
        return self.step.collate([value for _, value in self.typical])[0]


@dataclass(frozen=True)
class TensorSamples:
    calls: list[dict[str, Array]]
    classifiers: Mapping[str, str]
    rows: int

    def __len__(self) -> int:
        return len(self.calls)

    def feeds(self, number: int) -> Mapping[str, Array]:
        return self.calls[number]

    def results(self, model: Model, number: int) -> Mapping[str, Array]:
        outputs = model.run(self.calls[number])
        return {name: outputs[name] for name in self.classifiers or outputs}

    def batch(self) -> Mapping[str, Array]:
        return self.calls[0]


def read_samples(
    loaded: TaskModel, inputs: Inputs, reader: Reader, most: int, skip_errors: bool
) -> RowSamples | TensorSamples:
    """At most so many, drawn evenly from all the input. A copy could leak into the held-out."""
    require_tensors(loaded.model.outputs, "output")
    classifiers = _classifiers(loaded)
    if inputs.kind is Kind.TENSORS:
        batching = _batching(loaded.model)
        calls = _calls(loaded.model, batching, Path(inputs.paths[0]), most)
        distinct = {_digest(call): call for call in calls}
        return TensorSamples(list(distinct.values()), classifiers, batching.fixed or 1)

    batches: Iterable[list[Example]]
    if inputs.kind is Kind.IMAGES:
        images = loaded.image_job(loaded.recipe)
        step, batches = images.step, images.batches(iter(_drawn(map(Row, inputs.paths), most)))
    else:
        with TemporaryFile() as unused:
            rows = reader.rows(inputs, KeptColumns((), unused, Path()))
            drawn = _drawn((row for row in rows if not row.is_empty), most)
        texts = loaded.text_job(len(reader.columns) or 1, loaded.recipe, strips=True)
        step, batches = texts.step, texts.batches_in_turn(drawn)
    read = list(batches)
    if bad := [row.error for batch in read for row, _ in batch if row.error]:
        if not skip_errors:
            raise InputError(f"{bad[0]}. To leave out such samples, pass `skip_errors=`")
        logger.info(f"Left out {counted(len(bad), 'bad sample')}; the first: {bad[0]}")
    good = [batch for batch in read if not batch[0][0].error]
    examples = {_digest(step.collate([x[1]])[0]): x for batch in good for x in batch}
    compared = list(classifiers) or [spec.name for spec in step.outputs]
    if isinstance(loaded.readout, Embedding):
        compared = [vector_output(loaded.model.outputs, loaded.finish.head)]
    typical = good[len(good) // 2][:_TIMED_ROWS] if good else []
    step = replace(step, readout=None)
    return RowSamples(step, list(examples.values()), typical, compared, classifiers)


def side_files(files: ModelFiles) -> dict[str, Path | None]:
    """Each name that a task looks for beside a model, with this model's file if it has one."""
    places = transformer_places(files)
    found = {name: find_file(places, name) for name in _SIDE_FILES}
    for module in read_json(listing) if (listing := found["modules.json"]) else ():
        folder = Subfolder(files, module["path"])
        for name in ("config.json", "model.safetensors") if folder.name else ():
            if module["type"].endswith("Transformer"):
                break
            if path := folder.side_file(name):
                found[f"{folder.name}/{name}"] = path
    return found


def _classifiers(loaded: TaskModel) -> dict[str, str]:
    if not isinstance(readout := loaded.readout, Ranking | Entities):
        return {}
    rank = 2 if isinstance(readout, Ranking) else 3
    names = [x.name for x in loaded.model.outputs if x.shape is None or len(x.shape) == rank]
    scores = getattr(readout, "scores", None) or Scores.SOFTMAX
    return dict.fromkeys(["logits"] if "logits" in names else names, str(scores))


def _batching(model: Model) -> Batching:
    if not isinstance(batching := interface_of(model).batching, Batching):
        raise InputError(
            f"the tensors cannot be divided into samples, since {batching}. If the rows are "
            "independent, say so with `batch_axes=`"
        )
    return batching


def _calls(model: Model, batching: Batching, path: Path, most: int) -> Iterator[dict[str, Array]]:
    """Each has one row, or as many as the model's batch is fixed at."""
    interface, specs = interface_of(model), {spec.name: spec for spec in model.inputs}
    with TemporaryDirectory() as scratch, npy_files.open_arrays(path) as stored:
        arrays = npy_files.by_input(stored, model.inputs)
        shapes = shapes_in_order(interface, {name: x.shape for name, x in arrays.items()})
        interface.check(shapes)
        pairs = zip(interface.inputs, batching.inputs, strict=True)
        axes = {spec.name: axis for spec, axis in pairs if axis is not None}
        whole = {name: x.read() for name, x in arrays.items() if name not in axes}
        size = batching.fixed or 1
        for first in sorted(_drawn(range(0, (interface.rows(shapes) or 0) - size + 1, size), most)):
            rows = range(first, first + size)
            parts = {n: arrays[n].read_rows(axis, rows, Path(scratch)) for n, axis in axes.items()}
            yield {name: as_input(specs[name], x) for name, x in (whole | parts).items()}


def _drawn(items: Iterable[T], most: int) -> list[T]:
    """A reservoir sample, which is the same at every run."""
    rest, dice = iter(items), random.Random(0)
    drawn = list(islice(rest, most))
    for seen, item in enumerate(rest, most + 1):
        if (place := dice.randrange(seen)) < most:
            drawn[place] = item
    return drawn


def _digest(feeds: Mapping[str, Array]) -> Hashable:
    # The bytes of an array of strings are only their addresses.
    contents = (x.astype(str) if x.dtype.hasobject else x for x in feeds.values())
    return tuple((x.shape, xxhash.xxh3_128_digest(x.tobytes())) for x in contents)
