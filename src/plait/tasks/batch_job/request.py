"""One `plait run` from start to end, once its flags have been read."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import xxhash

from plait.ir import Array
from plait.loading import npy_files
from plait.loading.model_files import LocalModel, ModelFiles, locate
from plait.model import Model
from plait.support.errors import InputError, reporting_memory
from plait.support.options import Options
from plait.tasks.batch_job.destination import Destination, writing
from plait.tasks.batch_job.input_files import Inputs, Kind
from plait.tasks.batch_job.journal import INPUT, TASK
from plait.tasks.batch_job.journal_tables import JournalTables
from plait.tasks.batch_job.kept import KeptColumns
from plait.tasks.batch_job.migration import version_1_settings
from plait.tasks.batch_job.readers import Reader
from plait.tasks.batch_job.stream import Job, Runner, Tally, stream
from plait.tasks.batch_job.table import Spool
from plait.tasks.batch_job.task_choice import check_choices, load_for_task
from plait.tasks.batch_job.tensor_job import TensorJob
from plait.tasks.postprocessing.entities import Aggregation
from plait.tasks.postprocessing.pooling import Pool
from plait.tasks.postprocessing.top_k import Ranking, Scores
from plait.tasks.recipe import Recipe, Task
from plait.tasks.reporting import Reporter, counted, logger
from plait.tasks.rows import Row
from plait.tasks.task_model import TaskModel
from plait.tasks.text.text_job import TextJob


@dataclass(frozen=True, kw_only=True)
class Request:
    model: str
    options: Options
    inputs: Inputs
    reader: Reader
    keep: tuple[str, ...]
    recipe: Recipe
    skip_errors: bool
    runner: Runner
    reporter: Reporter

    def fulfil(self, destination: Destination) -> int | None:
        """Write the output, and give the number of its rows, if it has rows."""
        with reporting_memory():
            if self.inputs.kind is Kind.TENSORS:
                return self._tensors(destination)
            with ExitStack() as opened:
                with writing(destination.path):
                    file = opened.enter_context(TemporaryFile(dir=destination.journal.folder))
                return self._row_by_row(destination, KeptColumns(self.keep, file, destination.path))

    def _tensors(self, destination: Destination) -> int | None:
        scratch = destination.journal.folder
        check_choices(self.recipe, Task.NONE)
        with npy_files.open_arrays(Path(self.inputs.paths[0])) as stored:
            recipe = replace(self.recipe, task=Task.NONE)
            loaded = TaskModel(locate(self.model), self.options, recipe)
            with loaded.model as model:
                named = npy_files.by_input(stored, model.inputs)
                job = TensorJob(
                    model, named, loaded.finish, _ranking(loaded), destination.holds_lists
                )
                settings = self._settings(loaded)
                destination.begin(settings, lambda: settings)
                tables = job.tables(scratch, self.reporter)
                if destination.holds_lists or len(job.parts) == 1:
                    destination.write(tables if destination.holds_lists else list(tables))
                else:
                    with writing(destination.path), TemporaryFile(dir=scratch) as file:
                        destination.write(Spool(tables, file))
        return job.rows

    def _row_by_row(self, destination: Destination, kept: KeptColumns) -> int:
        paths, has_images = self.inputs.paths, self.inputs.kind is Kind.IMAGES
        rows = map(Row, paths) if has_images else self.reader.rows(self.inputs, kept)
        first, journal = next(rows), destination.journal
        total = len(paths) if has_images else None
        texts = 0 if has_images else len(self.reader.columns) or 1
        keeps_outputs = destination.resume and journal.predates_tasks
        loaded = load_for_task(self.model, self.options, self.recipe, texts, keeps_outputs)
        with loaded.model as model:
            job = self._job(loaded, texts)
            self._begin(destination, self._settings(loaded) | job.settings(), job, loaded.files)
            # Should every cell be empty, the columns still need their types.
            example = _example(job, model) if first.is_empty else {}
            run, every = partial(self.runner, job.step, model), chain([first], rows)
            tally = stream(job, run, every, total, destination, self.skip_errors, self.reporter)
        good = (outputs for part in journal for row, outputs in part if not row.error)
        if not (example := next(good, {} if tally.failed else example)):
            journal.clear()
            raise InputError(f"every row is bad; the first: {(tally.first_failed or first).error}")
        is_by_token = isinstance(job, TextJob) and job.is_by_token
        tables = JournalTables(
            journal=journal,
            kept=kept,
            example=example,
            by_token=[n for n, t in job.step.treatments.items() if is_by_token and t.token_axes],
            has_paths=has_images or len(paths) > 1,
            has_pairs=texts == 2,
            has_errors=self.skip_errors or tally.failed > 0,
        )
        _report_kept(tables, destination)
        destination.write(tables)
        self._report(tally, job)
        return tally.rows

    def _begin(
        self, destination: Destination, settings: dict[str, Any], job: Job, files: ModelFiles
    ) -> None:
        resumes = destination.resume and not destination.journal.is_empty
        named = self.recipe.tokenizer
        places = [files, LocalModel(named)] if named else [files]
        destination.begin(settings, partial(version_1_settings, settings, job, places))
        if resumes and destination.journal.is_empty:
            logger.info(
                "Computing the saved rows again, since this release corrects their results."
            )

    def _job(self, loaded: TaskModel, texts: int) -> Job:
        recipe = loaded.recipe
        if not texts:
            return loaded.image_job(recipe)
        job, config = loaded.text_job(texts, recipe, strips=True), loaded.tokenizer(texts).config
        names = [name for name, text in config.prompts.items() if text]
        if names and recipe.prompt is None and config.prompt(recipe.prompt_name) is None:
            logger.info(f"Using no prompt. The model has {names}: choose one with `prompt_name=`.")
        return job

    def _settings(self, loaded: TaskModel) -> dict[str, Any]:
        """What the results depend on. Backends and threads change only their rounding."""
        columns, recipe, ranking = self.reader.columns, loaded.recipe, _ranking(loaded)
        labels = getattr(loaded.readout, "labels", None)
        return {
            INPUT: self.inputs.fingerprint(),
            "the model": loaded.origin.identity.digest,
            # `--top` tells classifying from no task.
            TASK: None if recipe.task in (Task.NONE, Task.CLASSIFY) else recipe.task,
            "--signature": self.options.signature,
            "--precision": None if self.options.precision == "f32" else self.options.precision,
            "--column": columns[0] if len(columns) == 1 else columns,
            "--encoding": self.reader.encoding,
            "--delimiter": self.reader.delimiter,
            "--sheet": self.reader.sheet,
            "--header-line": self.reader.header_line,
            "--pool": None if recipe.pool is Pool.NONE else recipe.pool,
            "--normalize": recipe.normalize,
            "--top": ranking and ranking.top,
            "--scores": ranking and (ranking.scores or Scores.SOFTMAX),
            "--aggregation": None if recipe.aggregation is Aggregation.NONE else recipe.aggregation,
            "a label": labels and xxhash.xxh3_128_hexdigest(ascii(labels).encode()),
            "the reranker's activation": getattr(loaded.readout, "activation", None),
        }

    def _report(self, tally: Tally, job: Job) -> None:
        if (row := tally.first_cut) and isinstance(job, TextJob):
            cut = f"{tally.cut:,} of {counted(tally.rows, row.unit)}"
            first = row.place if len(self.inputs.paths) > 1 else f"{row.unit} {row.number}"
            logger.info(f"Cut {cut} at {job.limit} tokens; the first is {first}.")
        if row := tally.first_empty:
            share = f"{tally.empty:,} of {counted(tally.rows, 'row')} with an empty cell"
            advice = ". No row has any text: check `column=`" * (tally.empty == tally.rows)
            logger.info(f"Wrote nulls for {share}; the first: {row.error}{advice}.")
        if row := tally.first_failed:
            total = counted(tally.failed, "bad row")
            logger.info(f"Recorded {total} in the error column; the first: {row.error}")


def _example(job: Job, model: Model) -> dict[str, Array]:
    """The outputs for a made-up text, or none if the model refuses it."""
    assert isinstance(job, TextJob)
    (batch,) = job.batches_in_turn([Row("", text="a", text_pair="a")])
    return job.step.run(model, batch)[0][1]


def _report_kept(tables: JournalTables, destination: Destination) -> None:
    if not tables.kept.wanted:
        return
    for name, free in next(iter(tables)).kept_names().items():
        if free != name:
            logger.info(f"Kept {name!r} as {free!r}, since the output has a column of that name.")
    if destination.path.suffix.lower() == ".parquet":
        for name in tables.kept.untyped():
            logger.info(f"Kept {name!r} as text, since its values have no one type in Parquet.")


def _ranking(loaded: TaskModel) -> Ranking | None:
    return loaded.readout if isinstance(loaded.readout, Ranking) else None
