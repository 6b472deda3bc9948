"""One `plait run` from start to end, once its flags have been read."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import xxhash

from plait.loading import npy_files
from plait.loading.model_files import LocalModel, ModelFiles, locate, origin_of
from plait.loading.model_source import ModelSource
from plait.model import Model, open_model
from plait.support.errors import InputError, UnsupportedError, reporting_memory
from plait.support.options import Options
from plait.tasks.batch_job.destination import Destination, writing
from plait.tasks.batch_job.input_files import Inputs, Kind
from plait.tasks.batch_job.journal import INPUT
from plait.tasks.batch_job.migration import version_1_settings
from plait.tasks.batch_job.readers import Reader
from plait.tasks.batch_job.stream import Job, Runner, Tally, stream
from plait.tasks.batch_job.table import JournalTables, Spool
from plait.tasks.batch_job.tensor_job import TensorJob
from plait.tasks.images.image_job import ImageJob, preparation_for
from plait.tasks.postprocessing.embedding_head import load_head, transformer_places
from plait.tasks.postprocessing.outputs import Postprocessing
from plait.tasks.postprocessing.pooling import Pool
from plait.tasks.postprocessing.top_k import Ranking, Scores, load_ranking
from plait.tasks.reporting import Reporter, counted, logger
from plait.tasks.rows import Row
from plait.tasks.text.batching import IDS
from plait.tasks.text.config import TextConfig, load_text_config
from plait.tasks.text.text_job import TextJob
from plait.tasks.text.tokenizer import Tokenizer, read_tokenizer


@dataclass(frozen=True, kw_only=True)
class Request:
    model: str
    options: Options
    inputs: Inputs
    reader: Reader
    tokenizer: Path | None
    max_length: int | None
    prompt: str | None
    prompt_name: str | None
    preprocessor: Path | None
    image_overrides: dict[str, Any]
    pool: Pool | None
    normalize: bool
    top: int | None
    labels: Path | None
    scores: Scores | None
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
            files, origin, ranking = self._located()
            with open_model(origin) as model:
                ranking = ranking and ranking.for_outputs(model.outputs, self.scores)
                named = npy_files.by_input(stored, model.inputs)
                finish = self._finish(model, files)
                job = TensorJob(model, named, finish, ranking, destination.holds_lists)
                settings = self._settings(origin, ranking)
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
        files, origin, ranking = self._located()
        with open_model(origin) as model:
            if model.stateful:
                raise UnsupportedError(
                    "the model keeps state between calls, so each row would change the results of "
                    "the next: give it one .npy or .npz file, or call it from Python"
                )
            ranking = ranking and ranking.for_outputs(model.outputs, self.scores)
            job = self._job(model, files, ranking)
            self._begin(destination, self._settings(origin, ranking) | job.settings(), job, files)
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

    def _located(self) -> tuple[ModelFiles, ModelSource, Ranking | None]:
        files = locate(self.model)
        ranking = load_ranking(files, self.top, self.labels, self.scores) if self.top else None
        return files, origin_of(self.model, files, self.options), ranking

    def _begin(
        self, destination: Destination, settings: dict[str, Any], job: Job, files: ModelFiles
    ) -> None:
        resumes = destination.resume and not destination.journal.is_empty
        places = [files, LocalModel(self.tokenizer)] if self.tokenizer else [files]
        destination.begin(settings, partial(version_1_settings, settings, job, places))
        if resumes and destination.journal.is_empty:
            logger.info(
                "Computing the saved rows again, since this release corrects their results."
            )

    def _job(self, model: Model, files: ModelFiles, ranking: Ranking | None) -> Job:
        finish = self._finish(model, files)
        if self.inputs.kind is Kind.IMAGES:
            preparation = preparation_for(model, files, self.preprocessor, self.image_overrides)
            return ImageJob(model, preparation, finish, ranking)
        places = transformer_places(files)
        stored = read_tokenizer(places, self.tokenizer)
        config = load_text_config(places, LocalModel(self.tokenizer) if self.tokenizer else None)
        tokenizer = Tokenizer(stored, config, len(self.reader.columns) or 1)
        return TextJob(model, tokenizer, self.max_length, self._prompt(config), finish, ranking)

    def _finish(self, model: Model, files: ModelFiles) -> Postprocessing:
        reads_tokens = any(spec.name == IDS for spec in model.inputs)
        head = load_head(files, self.pool) if reads_tokens else None
        return Postprocessing(self.pool, self.normalize, head)

    def _prompt(self, config: TextConfig) -> str:
        prompt = config.prompt(self.prompt_name) if self.prompt is None else self.prompt
        if prompt is None and (names := [name for name, text in config.prompts.items() if text]):
            logger.info(f"Using no prompt. The model has {names}: choose one with `prompt_name=`.")
        return prompt or ""

    def _settings(self, origin: ModelSource, ranking: Ranking | None) -> dict[str, Any]:
        """What the results depend on. Backends and threads change only their rounding."""
        columns = self.reader.columns
        return {
            INPUT: self.inputs.fingerprint(),
            "the model": origin.identity.digest,
            "--signature": self.options.signature,
            "--precision": None if self.options.precision == "f32" else self.options.precision,
            "--column": columns[0] if len(columns) == 1 else columns,
            "--encoding": self.reader.encoding,
            "--delimiter": self.reader.delimiter,
            "--pool": None if self.pool is Pool.NONE else self.pool,
            "--normalize": self.normalize,
            "--top": self.top,
            "--scores": ranking and (ranking.scores or Scores.SOFTMAX),
            "a label": ranking and xxhash.xxh3_128_hexdigest(ascii(ranking.labels).encode()),
        }

    def _report(self, tally: Tally, job: Job) -> None:
        if (row := tally.first_cut) and isinstance(job, TextJob):
            cut = f"{tally.cut:,} of {counted(tally.rows, row.unit)}"
            first = row.place if len(self.inputs.paths) > 1 else f"{row.unit} {row.number}"
            logger.info(f"Cut {cut} at {job.limit} tokens; the first is {first}.")
        if row := tally.first_failed:
            total = counted(tally.failed, "bad row")
            logger.info(f"Recorded {total} in the error column; the first: {row.error}")
