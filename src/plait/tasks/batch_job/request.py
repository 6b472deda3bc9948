"""One `plait run` from start to end, once its flags have been read."""

from __future__ import annotations

from collections.abc import Collection, Iterable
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
from plait.loading.model_files import LocalModel, ModelFiles, locate, origin_of
from plait.loading.model_source import ModelSource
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
from plait.tasks.batch_job.stream import Runner, Tally, run_here, stream
from plait.tasks.batch_job.table import Spool
from plait.tasks.batch_job.task_choice import asked_task, check_choices, generates, load_for_task
from plait.tasks.batch_job.tensor_job import TensorJob
from plait.tasks.generation.opening import open_generator
from plait.tasks.images.image_job import ImageJob
from plait.tasks.postprocessing.entities import Aggregation
from plait.tasks.postprocessing.pooling import Pool
from plait.tasks.postprocessing.top_k import Ranking, Scores
from plait.tasks.recipe import Recipe, Task
from plait.tasks.reporting import Reporter, counted, logger
from plait.tasks.rows import ChatRow, Row
from plait.tasks.task_model import TaskModel
from plait.tasks.text.text_job import TextJob

Job = TextJob | ImageJob


@dataclass(frozen=True)
class _Done:
    """What the output needs to know of the job whose results are in the journal."""

    tally: Tally
    example: dict[str, Array]  # Should every cell be empty, the columns still need their types.
    by_token: Collection[str] = ()
    texts: Collection[str] = ()
    limit: int | None = None  # At which texts were cut.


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
        rest = map(Row, paths) if has_images else self.reader.rows(self.inputs, kept)
        first, journal, recipe = next(rest), destination.journal, self.recipe
        rows = chain([first], rest)
        texts = 0 if has_images else len(self.reader.columns) or 1
        resumes = destination.resume and not journal.is_empty
        # A run that was saved before the command picked tasks keeps the model's own outputs.
        keeps_outputs = resumes and journal.predates_tasks and not recipe.task
        asked = Task.NONE if keeps_outputs else asked_task(recipe, self.options)
        files = locate(self.model, prefers_weights=asked is not Task.NONE)
        if generates(files, recipe, asked, texts, resumes and journal.task != Task.GENERATE):
            done = self._generate(files, rows, destination)
        else:
            loaded = load_for_task(self.model, files, self.options, recipe, asked, texts)
            done = self._compute(loaded, texts, rows, first.is_empty, destination)
        tally = done.tally
        good = (outputs for part in journal for row, outputs in part if not row.error)
        if not (example := next(good, {} if tally.failed else done.example)):
            journal.clear()
            raise InputError(f"every row is bad; the first: {(tally.first_failed or first).error}")
        tables = JournalTables(
            journal=journal,
            kept=kept,
            example=example,
            by_token=done.by_token,
            texts=done.texts,
            has_paths=has_images or len(paths) > 1,
            has_pairs=texts == 2,
            has_errors=self.skip_errors or tally.failed > 0,
        )
        _report_kept(tables, destination)
        destination.write(tables)
        self._report(tally, done.limit)
        return tally.rows

    def _compute(
        self,
        loaded: TaskModel,
        texts: int,
        rows: Iterable[Row],
        needs_example: bool,
        destination: Destination,
    ) -> _Done:
        total = None if texts else len(self.inputs.paths)
        with loaded.model as model:
            job = self._job(loaded, texts)
            self._begin(destination, self._settings(loaded) | job.settings(), job, loaded.files)
            example = _example(job, model) if needs_example else {}
            run, unit = partial(self.runner, job.step, model), job.step.unit
            rows = map(_without_messages, rows)
            tally = stream(
                job, run, rows, total, unit, destination, self.skip_errors, self.reporter
            )
        if not isinstance(job, TextJob):
            return _Done(tally, example)
        by_token = [n for n, t in job.step.treatments.items() if job.is_by_token and t.token_axes]
        return _Done(tally, example, by_token=by_token, limit=job.limit)

    def _generate(self, files: ModelFiles, rows: Iterable[Row], destination: Destination) -> _Done:
        # Imported here, because it brings in the ops, which are slow to load.
        from plait.tasks.generation import generation_job as replies

        if self.runner is not run_here:
            raise InputError("`ray=` does not apply to generating text")
        with open_generator(self.model, self.options) as generator:
            job = replies.GenerationJob(generator, self.recipe.generation, self.recipe.prompt)
            shared = self._shared_settings(origin_of(files, self.options), Task.GENERATE)
            settings = shared | job.settings()
            destination.begin(settings, lambda: settings)
            if not (job.is_chat or self.recipe.generation.raw):
                logger.info("The model has no chat template, so it continues each text.")
            tally = stream(
                job, job.run, rows, None, "row", destination, self.skip_errors, self.reporter
            )
        example = replies.reply_outputs("", "")
        return _Done(tally, example, texts=list(example))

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

    def _shared_settings(self, origin: ModelSource, task: Task | None) -> dict[str, Any]:
        """What any task's results depend on. Backends and threads change only their rounding."""
        columns = self.reader.columns
        return {
            INPUT: self.inputs.fingerprint(),
            "the model": origin.identity.digest,
            # `--top` tells classifying from no task.
            TASK: None if task in (Task.NONE, Task.CLASSIFY) else task,
            "--signature": self.options.signature,
            "--precision": None if self.options.precision == "f32" else self.options.precision,
            "--column": columns[0] if len(columns) == 1 else columns,
            "--encoding": self.reader.encoding,
            "--delimiter": self.reader.delimiter,
            "--sheet": self.reader.sheet,
            "--header-line": self.reader.header_line,
        }

    def _settings(self, loaded: TaskModel) -> dict[str, Any]:
        recipe, ranking = loaded.recipe, _ranking(loaded)
        labels = getattr(loaded.readout, "labels", None)
        return self._shared_settings(loaded.origin, recipe.task) | {
            "--pool": None if recipe.pool is Pool.NONE else recipe.pool,
            "--normalize": recipe.normalize,
            "--top": ranking and ranking.top,
            "--scores": ranking and (ranking.scores or Scores.SOFTMAX),
            "--aggregation": None if recipe.aggregation is Aggregation.NONE else recipe.aggregation,
            "a label": labels and xxhash.xxh3_128_hexdigest(ascii(labels).encode()),
            "the reranker's activation": getattr(loaded.readout, "activation", None),
        }

    def _report(self, tally: Tally, limit: int | None) -> None:
        if row := tally.first_cut:
            cut = f"{tally.cut:,} of {counted(tally.rows, row.unit)}"
            first = row.place if len(self.inputs.paths) > 1 else f"{row.unit} {row.number}"
            logger.info(f"Cut {cut} at {limit} tokens; the first is {first}.")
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


def _without_messages(row: Row) -> Row:
    if not isinstance(row, ChatRow) or row.error:
        return row
    return replace(row, text="").failed("has a list of messages, which only `task=generate` takes")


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
