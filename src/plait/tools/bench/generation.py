"""A language model timed as it loads, reads a prompt, and decodes alone or for many requests."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from plait.support.errors import InputError, reporting_memory
from plait.support.hardware import cpu_name
from plait.support.options import Options

if TYPE_CHECKING:
    from plait.tools.bench.rounds import Progress

# The lengths are those of llama-bench, so that the two can be compared.
PROMPT_TOKENS, REPLY_TOKENS, CONCURRENCY, ROUNDS = 512, 128, (4, 16), 3


class Pieces(Protocol):
    def __iter__(self) -> Iterator[Any]: ...

    def close(self) -> None: ...


class LanguageModel(Protocol):
    """What is used of `plait.tasks.Generator`, which the tools may not import."""

    @property
    def context_length(self) -> int: ...

    def tokenize(self, prompt: Any) -> list[int]: ...

    def stream(
        self, prompt: Any, *, max_tokens: int, temperature: float, ignore_eos: bool
    ) -> Pieces: ...


@dataclass(frozen=True)
class Workload:
    """None is the default, which for a length shrinks to fit the model's context."""

    prompt_tokens: int | None = None
    max_tokens: int | None = None
    concurrency: tuple[int, ...] | None = None
    rounds: int | None = None


def benchmark_generation(
    model: str,
    load: Callable[[], AbstractContextManager[LanguageModel]],
    options: Options,
    workload: Workload,
    progress: Progress,
) -> dict[str, Any]:
    """The report of `plait bench --json`."""
    started = time.perf_counter()
    with reporting_memory(), load() as llm:
        load_seconds = time.perf_counter() - started
        prompt = _fitted("prompt_tokens", workload.prompt_tokens, PROMPT_TOKENS, llm)
        reply = _fitted("max_tokens", workload.max_tokens, REPLY_TOKENS, llm)
        several = sorted(set(workload.concurrency or CONCURRENCY) - {1})
        # Each is the number of requests, and the tokens of their prompts and of their replies.
        cases = [(1, prompt, 1), *((requests, 1, reply) for requests in (1, *several))]
        timer, rounds = _Timer(llm), workload.rounds or ROUNDS
        rows = []
        with progress(len(cases) * rounds, "rounds") as advance:
            for requests, asked, given in cases:
                # Each size of a step is planned when it first occurs.
                timer.seconds(requests, asked, min(given, requests + 1))
                seconds = []
                for _ in range(rounds):
                    seconds.append(timer.seconds(requests, asked, given))
                    advance(1)
                rows.append(_row(requests, max(asked, given), seconds))
    return {
        "model": model,
        "cpu": cpu_name(),
        "threads": options.threads,
        "precision": options.precision,
        "load_seconds": load_seconds,
        "prompt": rows[0],
        "decoding": rows[1],
        "concurrent": rows[2:],
    }


class _Timer:
    def __init__(self, llm: LanguageModel) -> None:
        self._llm, self._random = llm, np.random.default_rng(0)
        self._known_ids = max(llm.tokenize("The quick brown fox jumps over the lazy dog.")) + 1

    def seconds(self, requests: int, prompt_tokens: int, reply_tokens: int) -> float:
        """From the first request to the last token. Random prompts share no prefix to reuse."""
        prompts = self._random.integers(self._known_ids, size=(requests, prompt_tokens)).tolist()
        with ExitStack() as opened:
            streams = [
                self._llm.stream(x, max_tokens=reply_tokens, temperature=0, ignore_eos=True)
                for x in prompts
            ]
            for stream in streams:
                opened.enter_context(closing(stream))
            started = time.perf_counter()
            for _ in zip(*streams, strict=True):
                pass
            return time.perf_counter() - started


def _fitted(name: str, given: int | None, usual: int, llm: LanguageModel) -> int:
    """A prompt leaves room for one token of reply, and a reply for one of prompt."""
    most = llm.context_length - 1
    if given and given > most:
        raise InputError(f"`{name}=` is {given:,}, but the model's context allows {most:,}")
    return given or min(usual, most)


def _row(requests: int, tokens: int, seconds: list[float]) -> dict[str, Any]:
    return {
        "requests": requests,
        "tokens": tokens,
        "tokens_per_second": requests * tokens / statistics.median(seconds),
        "rounds_seconds": seconds,
    }
