"""What the public tasks share: loading, pickling, and taking a list in memory through a job."""

from __future__ import annotations

import copyreg
import inspect
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence, Set
from contextlib import closing, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

from plait.frontends import is_address
from plait.ir import Array
from plait.loading.hub import HubModel
from plait.loading.model_files import locate
from plait.model import Model
from plait.support.errors import InputError, reporting_memory, warn
from plait.support.options import LOAD_OPTIONS, Options, whole
from plait.support.resources import has_grant
from plait.tasks.batch_runner import BatchRunner
from plait.tasks.recipe import Recipe, Task
from plait.tasks.reporting import counted, progress_bar
from plait.tasks.rows import Example, Row, has_surrogate, listed
from plait.tasks.task_model import TaskModel

if TYPE_CHECKING:
    import pyarrow as pa

Outputs = dict[str, Array]
_FILES = ("tokenizer", "labels", "preprocessor")


class BaseTask(ABC):
    """Any number of threads may call it at once. It pickles as its source and its options."""

    _task: ClassVar[Task]

    def __init__(self, source: str | os.PathLike[str], **options: Any) -> None:
        """`options` are those of `plait.load`, and files that replace the model's own:
        `tokenizer`, `labels` and `preprocessor`.
        """
        if not isinstance(source, str | os.PathLike):
            raise InputError(f"expected a hub address or a path, found {type(source).__name__}")
        if unknown := sorted(options.keys() - {*LOAD_OPTIONS, *_FILES}):
            raise InputError(f"there is no option {unknown[0]!r}")
        given = {key: options.pop(key, None) for key in _FILES}
        named: dict[str, Any] = {key: Path(path).absolute() for key, path in given.items() if path}
        checked = Options.of(**options)
        # The tokenizer is read at the first call, perhaps in another working directory.
        source = source if is_address(source) else Path(source).absolute()
        files = locate(source, prefers_weights=True)
        self._loaded = TaskModel(files, checked, Recipe(task=self._task, **named))
        # The very file, and on the hub its commit, so that every copy gives the same results.
        found = files.address if isinstance(files, HubModel) else str(files.path)
        plain = self._loaded.origin.to_dict()["options"]
        self._arguments = {"source": found} | {key: plain[key] for key in options if key in plain}
        self._arguments |= {key: str(path) for key, path in named.items()}

    @property
    def model(self) -> Model:
        return self._loaded.model

    def stage(self, *columns: str, **arguments: Any) -> Stage:
        """A function that adds this task's results to a batch, which is a dict of columns.

        It reads one column, or the two of a pair. `arguments` are those of the task's method.
        """
        if not 1 <= len(columns) <= 2 or not all(isinstance(name, str) for name in columns):
            raise InputError(f"expected the name of one column, or of two; found {columns}")
        _, *known = inspect.signature(self).parameters  # type: ignore[arg-type]
        if unknown := sorted(arguments.keys() - known):
            raise InputError(f"there is no argument {unknown[0]!r}; {self._task} takes {known}")
        return Stage(self, columns, arguments)

    def close(self) -> None:
        self.model.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return copyreg.__newobj__, (type(self),), self._arguments  # type: ignore[attr-defined]

    def __setstate__(self, arguments: dict[str, Any]) -> None:
        # As for a `Model`, a process that was granted some of the cores keeps to those.
        if has_grant():
            arguments = {key: value for key, value in arguments.items() if key != "threads"}
        type(self).__init__(self, **arguments)

    @abstractmethod
    def _columns(self, inputs: Sequence[Any], **arguments: Any) -> dict[str, Any]:
        """The results as `plait run` names them."""

    def _arrow_types(self) -> dict[str, pa.DataType]:
        return {}

    def _over_texts(
        self, items: Sequence[Any], texts: int, progress: bool, **choices: Any
    ) -> list[Outputs]:
        """Each item is one text, or a pair of them."""
        if choices.get("max_length") is not None:
            choices["max_length"] = whole("max_length", choices["max_length"])
        rows = [_text_row(number, item, texts) for number, item in enumerate(items)]
        job = self._loaded.text_job(texts, replace(self._loaded.recipe, **choices), strips=False)
        results = self._computed(job.step, job.batches_in_turn(rows), len(rows), progress)
        if cut := [row for row, _ in results if row.is_cut]:
            of_all = f"{len(cut):,} of {counted(len(rows), 'text' if texts == 1 else 'pair')}"
            warn(f"cut {of_all} at {job.limit} tokens; the first is item {cut[0].number}")
        return [outputs for _, outputs in results]

    def _computed(
        self, step: BatchRunner, batches: Iterable[list[Example]], total: int, progress: bool
    ) -> list[tuple[Row, Outputs]]:
        results = []
        shown = progress_bar(total, "items") if progress else nullcontext(lambda count: None)
        each: Any = iter(batches)
        with reporting_memory(), shown as advance, closing(each):
            for batch in each:
                results += (computed := step.run(self.model, batch))
                if error := next((row.error for row, _ in computed if row.error), None):
                    raise InputError(error)
                advance(len(batch))
        return sorted(results, key=lambda result: result[0].index)


@dataclass(frozen=True)
class Stage:
    """For `Dataset.map` after `batch`, and for `plait.ray.infer`."""

    task: BaseTask
    columns: tuple[str, ...]
    arguments: Mapping[str, Any]

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        results = self.results(batch)
        if taken := [name for name in results if name in batch]:
            raise InputError(f"the result {taken[0]!r} would overwrite a column: rename that")
        return {**batch, **results}

    def results(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        if not isinstance(batch, Mapping) or any(name not in batch for name in self.columns):
            found = list(batch) if isinstance(batch, Mapping) else type(batch).__name__
            raise InputError(f"expected a batch with the columns {self.columns}, found {found}")
        first, *second = (listed(batch[name], f"column {name!r}") for name in self.columns)
        if second and len(first) != len(second[0]):
            raise InputError(
                f"the columns {self.columns} have {len(first)} and {len(*second)} rows"
            )
        inputs = list(zip(first, *second, strict=True)) if second else first
        return self.task._columns(inputs, **self.arguments)

    def arrow_types(self) -> dict[str, pa.DataType]:
        """Of the results whose values may not show their type, such as lists that are empty."""
        return self.task._arrow_types()


def _text_row(number: int, item: Any, texts: int) -> Row:
    row = Row("", "item", number, index=number)
    is_several = isinstance(item, Iterable) and not isinstance(item, str | bytes | Mapping | Set)
    parts = [*item] if is_several else [item]
    if len(parts) != texts or not all(isinstance(part, str) for part in parts):
        expected = "a text" if texts == 1 else "a pair of texts"
        raise InputError(f"{row.place} must be {expected}, found {item!r:.60}")
    if any(map(has_surrogate, parts)):
        raise InputError(f"{row.place} has half of a surrogate pair")
    return replace(row, text=str(parts[0]), text_pair="".join(parts[1:]))
