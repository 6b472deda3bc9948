"""Embedding, reranking and classifying, by the very jobs that `plait.tasks` runs."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from plait.ir import Array, Batching
from plait.model import Model, program_of
from plait.serve.metrics import ModelMetrics
from plait.serve.refusals import too_large
from plait.serve.scheduling.batch_queue import BatchQueue, Cancelled, Part, Work
from plait.serve.scheduling.memory import Claim
from plait.serve.scheduling.scheduler import Scheduler
from plait.support.errors import InputError
from plait.tasks.postprocessing.top_k import Ranking
from plait.tasks.recipe import Task
from plait.tasks.rows import Example, Result, Row
from plait.tasks.task_model import TaskModel
from plait.tasks.text.batching import Budget
from plait.tasks.text.text_job import TextJob

# Fewer tokens leave a large model waiting for its weights.
_LEAST_TOKENS = 256
# Tokenising so many characters takes less time than handing them to a thread.
_SHORT = 4096
# A row's objects, beside its tokens and its results.
_ROW_BYTES = 1500
_SAMPLE = "A server is ready once it has answered this. "


class Asked(NamedTuple):
    """What requests must agree in to share a batch."""

    texts: int = 1  # In each row.
    prompt_name: str | None = None
    is_raw: bool = False  # Without the scores' activation, or an embedding's last normalisation.


@dataclass(frozen=True)
class TextResults:
    outputs: list[dict[str, Array]]
    tokens: int
    truncated: int  # Rows.


class TextService:
    def __init__(self, loaded: TaskModel, scheduler: Scheduler, metrics: ModelMetrics) -> None:
        self._loaded, self._metrics, model = loaded, metrics, loaded.model
        self._is_proven = isinstance(program_of(model).interface.batching, Batching)
        self._jobs: dict[Asked, TextJob] = {}
        most = Budget.when_packed(model.threads).tokens
        self.queue = BatchQueue(scheduler, metrics, model, _LEAST_TOKENS, most)
        self.task = loaded.recipe.task or Task.NONE
        ranking = loaded.readout
        self.labels = ranking.labels if isinstance(ranking, Ranking) else ()
        self._result_bytes = 0
        self._warm_up()

    @property
    def limit(self) -> int | None:
        """In tokens."""
        return self._job(Asked()).limit

    @property
    def cut_side(self) -> str:
        tokenizer = self._loaded.tokenizer(1)
        return tokenizer.stored.cut_side(tokenizer.config)

    async def compute(
        self, items: Sequence[Sequence[str]], asked: Asked, claim: Claim, may_cut: bool = True
    ) -> TextResults:
        scheduler = self.queue.scheduler
        if not items:
            raise InputError("the request has no texts")
        if len(items) > (most := scheduler.limits.texts):
            raise too_large(f"the request has {len(items):,} texts, but the limit is {most:,}")
        scheduler.admit(self.queue, is_long=False)
        characters = sum(len(text) for item in items for text in item)
        tokens_at_most = min(characters, len(items) * (self.limit or characters))
        claim.add(len(items) * (_ROW_BYTES + self._result_bytes) + 5 * tokens_at_most)
        prepare = partial(self._work, items, asked, may_cut)
        is_short = characters + 100 * len(items) < _SHORT and asked in self._jobs
        work = prepare() if is_short else await asyncio.to_thread(prepare)
        results: list[Result] = [x for part in await self.queue.submit(work) for x in part]
        results.sort(key=lambda result: result[0].index)
        tokens, cut = (sum(getattr(x, key) for x, _ in results) for key in ("tokens", "is_cut"))
        self._metrics.read.inc(tokens)
        self._metrics.truncated.inc(cut)
        return TextResults([outputs for _, outputs in results], tokens, cut)

    def _job(self, asked: Asked) -> TextJob:
        if asked not in self._jobs:
            top = len(self.labels) or None
            recipe = replace(self._loaded.recipe, prompt_name=asked.prompt_name, top=top)
            job = self._loaded.text_job(asked.texts, recipe, strips=False, is_raw=asked.is_raw)
            self._jobs[asked] = job
        return self._jobs[asked]

    def _work(
        self, items: Sequence[Sequence[str]], asked: Asked, may_cut: bool
    ) -> Work[list[Example]]:
        job = self._job(asked)
        rows = (Row("", "item", n, x[0], "".join(x[1:]), n) for n, x in enumerate(items))
        batches = []
        for batch in job.batches_in_turn(rows):
            for row, _ in batch:
                if row.error:
                    raise InputError(row.error)
                if row.is_cut and not may_cut:
                    raise too_large(f"{row.place} has more than the model's {job.limit} tokens")
            # Without a proof, a row's result may depend on its batch, which so stays the library's.
            batches += [[example] for example in batch] if self._is_proven else [batch]
        parts = [Part(x, sum(row.tokens for row, _ in x), len(x)) for x in batches]
        return Work(parts, partial(self._compute, job), asked if self._is_proven else None)

    def _compute(
        self, job: TextJob, model: Model, parts: Sequence[list[Example]], cancelled: Cancelled
    ) -> list[list[Result] | InputError]:
        examples = [example for part in parts for example in part]
        results: dict[int, Result] = {}
        for batch in job.grouped(examples) if len(parts) > 1 else parts:
            computed = job.step.run(model, batch, cancelled)
            results.update(zip(map(id, batch), computed, strict=True))
        own = ([results[id(example)] for example in part] for part in parts)
        return [next((InputError(row.error) for row, _ in x if row.error), x) for x in own]

    def _warm_up(self) -> None:
        usual = Asked(2 if self.task is Task.RERANK else 1)
        work = self._work([[_SAMPLE * 8] * usual.texts], usual, may_cut=True)
        batch = work.parts[0].content
        self._loaded.model.warmup(self._job(usual).step.collate([batch[0][1]])[0])
        (outcome,) = self.queue.warm_up(work)
        if isinstance(outcome, InputError):
            raise outcome
        self._result_bytes = sum(each.nbytes for each in outcome[0][1].values())
        self._job(Asked())
