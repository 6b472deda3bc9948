"""One `plait run` from start to end, once its flags have been read."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from plait.cli import arrays
from plait.cli.inference.destination import Destination
from plait.cli.inference.images import ImageJob, preparation_for
from plait.cli.inference.inputs import Inputs, Kind
from plait.cli.inference.journal import INPUT
from plait.cli.inference.labels import Ranking, Scores, load_ranking
from plait.cli.inference.pooling import Finish
from plait.cli.inference.readers import Reader
from plait.cli.inference.results import JournalTables
from plait.cli.inference.rows import Row
from plait.cli.inference.stream import Job, Runner, Tally, stream
from plait.cli.inference.tensors import infer_tensors
from plait.cli.inference.text import TextJob
from plait.cli.inference.tokens import load_tokenizer
from plait.cli.messages import counted, say
from plait.cli.source import ModelFiles, locate, origin_of
from plait.errors import InputError, UnsupportedError
from plait.model import Model, open_model
from plait.options import Options
from plait.origin import Origin


@dataclass(frozen=True, kw_only=True)
class Request:
    model: str
    options: Options
    inputs: Inputs
    reader: Reader
    tokenizer: Path | None
    max_length: int | None
    preprocessor: Path | None
    image_overrides: dict[str, Any]
    finish: Finish
    top: int | None
    labels: Path | None
    scores: Scores | None
    skip_errors: bool
    runner: Runner

    def fulfil(self, destination: Destination) -> int | None:
        """Write the output, and give the number of its rows, if it has rows."""
        if self.inputs.kind is Kind.TENSORS:
            return self._in_one_call(destination)
        return self._row_by_row(destination)

    def _in_one_call(self, destination: Destination) -> int | None:
        tensors = arrays.read_arrays(Path(self.inputs.paths[0]))
        _, origin, ranking = self._located()
        with open_model(origin) as model:
            ranking = ranking and ranking.for_outputs(model.outputs, self.scores)
            feeds = arrays.as_feeds(tensors, model.inputs)
            destination.begin(self._settings(origin, ranking))
            table = infer_tensors(model, feeds, self.finish, ranking, destination.holds_lists)
        destination.write([table])
        return table.rows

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
            destination.begin(self._settings(origin, ranking) | job.settings())
            tally = stream(job, model, self.runner, rows, total, destination, self.skip_errors)
        if tally.first_failed and tally.failed == tally.rows:
            destination.journal.clear()
            raise InputError(f"every row is bad; the first: {tally.first_failed.error}")
        tables = JournalTables(
            destination.journal,
            has_paths=has_images or len(paths) > 1,
            has_tokens=isinstance(job, TextJob) and job.is_by_token,
            has_errors=self.skip_errors or tally.failed > 0,
        )
        destination.write(tables)
        self._report(tally, job)
        return tally.rows

    def _located(self) -> tuple[ModelFiles, Origin, Ranking | None]:
        files = locate(self.model)
        ranking = load_ranking(files, self.top, self.labels, self.scores) if self.top else None
        return files, origin_of(self.model, files, self.options), ranking

    def _job(self, model: Model, files: ModelFiles, ranking: Ranking | None) -> Job:
        if self.inputs.kind is Kind.IMAGES:
            preparation = preparation_for(model, files, self.preprocessor, self.image_overrides)
            return ImageJob(model, preparation, self.finish, ranking)
        tokenizer = load_tokenizer(files, self.tokenizer)
        return TextJob(model, tokenizer, self.max_length, self.finish, ranking)

    def _settings(self, origin: Origin, ranking: Ranking | None) -> dict[str, Any]:
        """What the results depend on. Backends and threads change only their rounding."""
        return {
            INPUT: self.inputs.fingerprint(),
            "the model": origin.digest,
            "--signature": self.options.signature,
            "--precision": None if self.options.precision == "f32" else self.options.precision,
            "--column": self.reader.column,
            "--encoding": self.reader.encoding,
            "--delimiter": self.reader.delimiter,
            "--pool": self.finish.pool,
            "--normalize": self.finish.normalize,
            "--top": self.top,
            "--scores": ranking and (ranking.scores or Scores.SOFTMAX),
            "a label": ranking and xxhash.xxh3_128_hexdigest(ascii(ranking.labels).encode()),
        }

    def _report(self, tally: Tally, job: Job) -> None:
        if (row := tally.first_cut) and isinstance(job, TextJob):
            total = counted(tally.rows, row.unit)
            first = row.place if len(self.inputs.paths) > 1 else f"{row.unit} {row.number}"
            say(f"Cut {tally.cut:,} of {total} at {job.limit} tokens; the first is {first}.")
        if row := tally.first_failed:
            total = counted(tally.failed, "bad row")
            say(f"Recorded {total} in the error column; the first: {row.error}")
