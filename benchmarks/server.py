"""`plait serve` under load: beside other servers and direct calls, and far past its capacity."""

from __future__ import annotations

import asyncio
import base64
import itertools
import json
import os
import statistics
import sys
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path

import numpy as np
import uvloop
from huggingface_hub import hf_hub_download, snapshot_download

from benchmarks import inputs
from benchmarks.cases import THREADS
from benchmarks.hub_models import EXPORT, WEIGHTS, passages
from benchmarks.language_files import SMOLLM
from benchmarks.measures import print_tables
from benchmarks.web_clients import Connection, Server, request, started
from benchmarks.zoo import FOLDER
from plait.tasks import Embedder, Generator
from plait.tools.bench.rounds import PAUSE, median_ratio
from plait.tools.bench.standards import TOLERANCE

CLIENTS, ROUNDS, SECONDS = 32, 5, 4
STREAMS, TOKENS = 8, 128
OVERLOAD, OVERLOAD_SECONDS = 10, 300
WRAPPER = "FastAPI and ONNX Runtime"
INFINITY = Path(".venv-infinity/bin/infinity_emb").absolute()
_NO_REPORTS = {"DO_NOT_TRACK": "1", "INFINITY_ANONYMOUS_USAGE_STATS": "0"}

# Requests a second, and the seconds of each.
Load = tuple[float, list[float]]


def _plait(source: str, *flags: str) -> AbstractContextManager[Server]:
    line = [sys.executable, "-c", "from plait.cli import main; main()", "serve", f"m=hf://{source}"]
    return started([*line, *flags, "--threads", str(THREADS), "--grpc-port", "0", "--port"])


def _wrapper(threads: int, calls: int) -> AbstractContextManager[Server]:
    script = Path(__file__).with_name("fastapi_wrapper.py")
    return started([sys.executable, str(script), EXPORT, str(threads), str(calls)])


def _optimised_export() -> Path:
    """With Optimum 2, infinity-emb fails to optimise an export, or to find one in a subfolder."""
    from onnxruntime.transformers.optimizer import optimize_model

    if not (path := FOLDER / "minilm-optimised" / "model.onnx").exists():
        snapshot_download(EXPORT, allow_patterns=["*.json"], local_dir=path.parent)
        optimize_model(hf_hub_download(EXPORT, "onnx/model.onnx")).save_model_to_file(str(path))
    return path.parent


def _infinity(engine: str, batch: int) -> AbstractContextManager[Server]:
    source = WEIGHTS if engine == "torch" else "."
    line = f"{INFINITY} v2 --model-id {source} --served-model-name m --engine {engine} --device cpu"
    line += f" --dtype float32 --batch-size {batch} --no-bettertransformer --no-model-warmup"
    line += " --pooling-method mean --url-prefix /v1 --log-level warning --host 127.0.0.1 --port"
    return started(line.split(), os.environ | _NO_REPORTS, _optimised_export())


class Texts:
    """The request for each, and the vector that it must get."""

    def __init__(self, texts: Sequence[str]) -> None:
        asked = ({"model": "m", "input": text, "encoding_format": "base64"} for text in texts)
        self.requests = [request("/v1/embeddings", each) for each in asked]
        with Embedder(f"hf://{WEIGHTS}", threads=THREADS) as embedder:
            self._vectors = embedder.encode(texts)

    def check(self, number: int, status: int, body: bytes) -> None:
        if status != 200:
            raise SystemExit(f"a request got {status}: {body[:200]!r}")
        vector = np.frombuffer(base64.b64decode(json.loads(body)["data"][0]["embedding"]), "<f4")
        if not (error := np.linalg.norm(vector - self._vectors[number])) < TOLERANCE:
            raise SystemExit(f"a vector is off by {error:.1e}")


async def _closed_loop(port: int, texts: Texts, clients: int, seconds: float) -> Load:
    """All servers get whole passes over the same texts, in one order."""
    latencies, answers, deadline = [], [], time.perf_counter() + seconds
    passes = itertools.takewhile(lambda _: time.perf_counter() < deadline, itertools.count())
    numbers = itertools.chain.from_iterable(range(len(texts.requests)) for _ in passes)

    async def client() -> None:
        connection = await Connection.to(port)
        for number in numbers:
            start = time.perf_counter()
            answers.append((number, *await connection.ask(texts.requests[number])))
            latencies.append(time.perf_counter() - start)
        connection.transport.close()

    start = time.perf_counter()
    await asyncio.gather(*(client() for _ in range(clients)))
    rate = len(latencies) / (time.perf_counter() - start)
    for answer in answers:
        texts.check(*answer)
    return rate, latencies


def _load(server: Server, texts: Texts, clients: int, seconds: float) -> Load:
    time.sleep(PAUSE)
    with server.alone():
        return uvloop.run(_closed_loop(server.port, texts, clients, seconds))


def _passages() -> list[str]:
    """Within the model's limit, since the servers do not agree on that."""
    return [" ".join(text.split()[:170]) for text in passages()]


def _sentences() -> list[str]:
    return inputs.SENTENCES.read_text("utf-8").splitlines()


def throughput() -> Iterator[Sequence[object]]:
    """Each peer runs in several settings, of which a first pass picks the fastest."""
    settings = {
        "Plait": {"": _plait(WEIGHTS)},
        WRAPPER: {
            f"{calls} at once on {threads}": _wrapper(threads, calls)
            for threads, calls in ((THREADS, CLIENTS), (THREADS, 1), (1, THREADS))
        },
        "infinity-emb": {
            f"{engine}, batches of {batch}": _infinity(engine, batch)
            for engine in ("torch", "optimum")
            for batch in (32, 4)
        },
    }
    yield f"{CLIENTS} clients", "Server", "Requests a second", "Median, ms", "p99, ms", "Speed-up"
    with ExitStack() as stack:
        servers = {
            name: {label: stack.enter_context(each) for label, each in own.items()}
            for name, own in settings.items()
        }
        for title, given in ("Passages", _passages()), ("Sentences", _sentences() * 4):
            texts, best = Texts(given), {}
            for name, own in servers.items():
                rates = {label: _load(each, texts, CLIENTS, 1)[0] for label, each in own.items()}
                label = max(rates, key=rates.__getitem__)
                best[f"{name}: {label}".removesuffix(": ")] = own[label]
            best[f"{WRAPPER}, as they come"] = next(iter(servers[WRAPPER].values()))
            rounds = [
                {name: _load(each, texts, CLIENTS, SECONDS) for name, each in best.items()}
                for _ in range(ROUNDS)
            ]
            rates = {name: [each[name][0] for each in rounds] for name in best}
            for name in best:
                times = np.percentile([x for each in rounds for x in each[name][1]], [50, 99])
                ratio = f"{median_ratio(rates['Plait'], rates[name]):.2f}×" * (name != "Plait")
                rate = f"{statistics.median(rates[name]):.0f}"
                yield title, name, rate, *(f"{1000 * x:.0f}" for x in times), ratio


def lone() -> Iterator[Sequence[object]]:
    yield "One client, ms", "Direct", "Through the server", "Added"
    embedder = Embedder(f"hf://{WEIGHTS}", threads=THREADS)

    def direct(text: str) -> float:
        start = time.perf_counter()
        embedder.encode([text])
        return time.perf_counter() - start

    with _plait(WEIGHTS) as server:
        for title, given in ("Sentences", _sentences()), ("Passages", _passages()[:50]):
            texts, own, served = Texts(given), [], []
            for _ in range(4 * ROUNDS):
                time.sleep(PAUSE)
                own.append(list(map(direct, given)))
                served.append(_load(server, texts, 1, 0.01)[1])
            added = np.median(np.subtract(served, own)[1:])
            times = np.median(own[1:]), np.median(served[1:]), added
            yield title, *(f"{1000 * each:.2f}" for each in times)


def chat() -> Iterator[Sequence[object]]:
    yield f"{STREAMS} streams, tokens a second", "`Generator`", "Through the server", "Share"
    chats = [[{"role": "user", "content": text[:100]}] for text in passages()]
    choices = {"max_tokens": TOKENS, "ignore_eos": True, "temperature": 0}

    async def streamed(port: int, messages: object) -> str:
        connection = await Connection.to(port)
        asked = {"messages": messages, "stream": True} | choices
        _, body = await connection.ask(request("/v1/chat/completions", asked))
        connection.transport.close()
        events = map(json.loads, body.split(b"data: ")[1:-1])
        return "".join(each["choices"][0]["delta"].get("content", "") for each in events)

    async def all_streamed(port: int, prompts: Sequence[object]) -> list[str]:
        return await asyncio.gather(*(streamed(port, each) for each in prompts))

    source, own, served = SMOLLM["135M"], [], []
    generator = Generator(f"hf://{source}", precision="int4", threads=THREADS)
    with _plait(source, "--precision", "int4") as server:
        for number in range(ROUNDS + 1):
            prompts = chats[number * STREAMS :][:STREAMS]
            time.sleep(PAUSE)
            start = time.perf_counter()
            steps = list(zip(*(generator.stream(x, **choices) for x in prompts), strict=True))
            own.append(STREAMS * TOKENS / (time.perf_counter() - start))
            time.sleep(PAUSE)
            with server.alone():
                start = time.perf_counter()
                replies = uvloop.run(all_streamed(server.port, prompts))
                served.append(STREAMS * TOKENS / (time.perf_counter() - start))
            if replies != ["".join(x.text for x in each) for each in zip(*steps, strict=True)]:
                raise SystemExit("the replies differ")
    rates = (f"{statistics.median(each[1:]):.0f}" for each in (own, served))
    yield "SmolLM2-135M, int4", *rates, f"{median_ratio(served[1:], own[1:]):.0%}"


async def _open_loop(server: Server, texts: Texts, rate: float) -> list[Sequence[object]]:
    """A row for each minute. Requests are sent on time, whatever became of those before them."""
    idle: list[Connection] = []
    seconds: dict[int, list[float]] = {200: [], 429: []}
    rows, start, sent = [], time.perf_counter(), Counter()

    async def ask(number: int) -> None:
        while idle and idle[-1].transport.is_closing():
            idle.pop()
        connection, begun = (
            idle.pop() if idle else await Connection.to(server.port),
            time.perf_counter(),
        )
        status, body = await connection.ask(texts.requests[number])
        if status != 429:
            texts.check(number, status, body)
        seconds[status].append(time.perf_counter() - begun)
        idle.append(connection)

    async with asyncio.TaskGroup() as group:
        for minute in range(1, OVERLOAD_SECONDS // 60 + 1):
            while (elapsed := time.perf_counter() - start) < 60 * minute:
                while sent.total() < rate * elapsed:
                    group.create_task(ask(sent.total() % len(texts.requests)))
                    sent[minute] += 1
                await asyncio.sleep(0.005)
            counts = (f"{len(each):,}" for each in seconds.values())
            times = (f"{1000 * np.percentile(each, 99):,.0f}" for each in seconds.values())
            memory = f"{server.process.memory_info().rss / 1e6:.0f}"
            rows.append((minute, f"{sent[minute]:,}", *counts, *times, memory))
            seconds = {200: [], 429: []}
    return rows


def overload() -> Iterator[Sequence[object]]:
    texts = Texts(_passages())
    with _plait(WEIGHTS) as server:
        rate = OVERLOAD * max(_load(server, texts, CLIENTS, SECONDS)[0] for _ in range(2))
        headings = "Sent", "Right answers", "429", "Their p99, ms", "That of a 429", "Memory, MB"
        yield f"Minute, at {rate:.0f} requests a second", *headings
        with server.alone():
            yield from uvloop.run(_open_loop(server, texts, rate))


if __name__ == "__main__":
    print_tables([throughput, lone, chat, overload], __doc__)
