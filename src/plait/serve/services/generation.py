"""A language model's replies."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from typing import Any

from plait.serve.metrics import ModelMetrics
from plait.serve.refusals import too_large
from plait.serve.scheduling.memory import Claim
from plait.serve.scheduling.reply_queue import Replies, ReplyQueue
from plait.serve.scheduling.scheduler import Scheduler
from plait.support.errors import InputError
from plait.tasks import Generation, Generator
from plait.tasks.generation.reply import joined
from plait.tasks.generation.scheduler import Stream

MOST_REPLIES = 128  # To one request.
# A token as Python holds it, and as a piece that a slow client has yet to read.
_TOKEN_BYTES, _PIECE_BYTES = 40, 400


class GenerationService:
    def __init__(self, generator: Generator, scheduler: Scheduler, metrics: ModelMetrics) -> None:
        self.generator, self.queue = generator, ReplyQueue(scheduler, metrics, generator)
        self._warm_up()

    async def open(
        self, prompts: Sequence[Any], copies: int, choices: Mapping[str, Any], claim: Claim
    ) -> Replies:
        """So many replies to each prompt. `choices` are the arguments of `Generator.stream`."""
        if not prompts:
            raise InputError("the request has no prompt")
        if (count := len(prompts) * copies) > MOST_REPLIES:
            raise too_large(f"the request asks for {count:,} replies, past {MOST_REPLIES}")
        self.queue.scheduler.admit(self.queue, is_long=True)
        # If the client leaves meanwhile, the streams are dropped, and that cancels them.
        streams = await asyncio.to_thread(self._streams, prompts, copies, choices, claim)
        return self.queue.submit(streams, choices.get("max_tokens"))

    def _streams(
        self, prompts: Sequence[Any], copies: int, choices: Mapping[str, Any], claim: Claim
    ) -> list[Stream[Generation]]:
        seed, streams = choices.get("seed"), []
        with ExitStack() as stack:
            for prompt in prompts:
                for copy in range(copies):
                    own = choices if seed is None else {**choices, "seed": seed % 2**64 + copy}
                    streams.append(stream := self.generator.stream(prompt, **own))
                    stack.callback(stream.close)
                    claim.add(stream.prompt_length * _TOKEN_BYTES + 1024 * _PIECE_BYTES)
            stack.pop_all()
        return streams

    def _warm_up(self) -> None:
        generator = self.generator
        generator.generate([0], max_tokens=1, schema={})  # The first grammar indexes all tokens.
        prompt, count = [1] * min(16, generator.context_length // 2), 4
        started = time.perf_counter()
        generator.generate(prompt, max_tokens=count, ignore_eos=True)
        self.queue.pace.record(
            time.perf_counter() - started, generator.threads, len(prompt) + count
        )


async def gathered(replies: Replies) -> list[Generation]:
    """Each reply whole."""
    pieces: list[list[Generation]] = [[] for _ in replies.streams]
    with closing(replies):
        async for index, piece in replies:
            pieces[index].append(piece)
    return list(map(joined, pieces))
