"""One `plait run` from start to end, once its flags have been read."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import xxhash

from plait.loading import npy_files
from plait.loading.model_files import LocalModel, ModelFiles, locate
from plait.support.errors import InputError, reporting_memory
from plait.support.options import Options
from plait.tasks.batch_job.destination import Destination, writing
from plait.tasks.batch_job.input_files import Inputs, Kind
from plait.tasks.batch_job.journal import INPUT, TASK
from plait.tasks.batch_job.migration import version_1_settings
from plait.tasks.batch_job.readers import Reader
from plait.tasks.batch_job.stream import Job, Runner, Tally, stream
from plait.tasks.batch_job.table import JournalTables, Spool
from plait.tasks.batch_job.tensor_job import TensorJob
from plait.tasks.postprocessing.entities import Aggregation
from plait.tasks.postprocessing.pooling import Pool
from plait.tasks.postprocessing.top_k import Ranking, Scores
from plait.tasks.recipe import Recipe, Task, stated_task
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
    recipe: Recipe
    skip_errors: bool
    runner: Runner
    reporter: Reporter

    def fulfil(self, destination: Destination) -> int | None:
        """Write the output, and give the number of its rows, if it has rows."""
        with reporting_memory():
            if self.inputs.kind is Kind.TENSORS:
                return self._tensors(destination)
            return self._row_by_row(destination)

    def _tensors(self, destination: Destination) -> int | None:
        scratch = destination.journal.folder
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

    def _row_by_row(self, destination: Destination) -> int:
        paths, has_images = self.inputs.paths, self.inputs.kind is Kind.IMAGES
        rows = map(Row, paths) if has_images else self.reader.rows(self.inputs)
        total = len(paths) if has_images else None
        texts = 0 if has_images else len(self.reader.columns) or 1
        loaded = self._loaded(texts, destination.resume and destination.journal.predates_tasks)
        with loaded.model as model:
            job = self._job(loaded, texts)
            self._begin(destination, self._settings(loaded) | job.settings(), job, loaded.files)
            run = partial(self.runner, job.step, model)
            tally = stream(job, run, rows, total, destination, self.skip_errors, self.reporter)
        if tally.first_failed and tally.failed == tally.rows:
            destination.journal.clear()
            raise InputError(f"every row is bad; the first: {tally.first_failed.error}")
        has_paths, has_pairs = has_images or len(paths) > 1, len(self.reader.columns) == 2
        has_tokens = isinstance(job, TextJob) and job.is_by_token
        has_errors = self.skip_errors or tally.failed > 0
        destination.write(
            JournalTables(destination.journal, has_paths, has_pairs, has_tokens, has_errors)
        )
        self._report(tally, job)
        return tally.rows

    def _loaded(self, texts: int, keeps_outputs: bool) -> TaskModel:
        """With `keeps_outputs`, as in a run that was saved without a task, none is picked."""
        recipe, task = self.recipe, self.recipe.task
        if not task and (recipe.pool or keeps_outputs or self.options.signature):
            task = Task.NONE
        task = task or (Task.CLASSIFY if recipe.top else Task.TAG if recipe.aggregation else None)
        files = locate(self.model, prefers_weights=task is not Task.NONE)
        chosen = task or stated_task(files, texts)
        if recipe.normalize and not task and chosen is not Task.EMBED:
            chosen = Task.NONE
        return TaskModel(files, self.options, replace(recipe, task=chosen), is_guess=not task)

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
        if recipe.task is Task.RERANK and texts == 1:
            raise InputError("a reranker scores pairs: name two columns, each with `column=`")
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
        if row := tally.first_failed:
            total = counted(tally.failed, "bad row")
            logger.info(f"Recorded {total} in the error column; the first: {row.error}")


def _ranking(loaded: TaskModel) -> Ranking | None:
    return loaded.readout if isinstance(loaded.readout, Ranking) else None
