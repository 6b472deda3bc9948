"""What `precision="int8"` gains on hub models, and what it costs."""

from __future__ import annotations

import multiprocessing
import statistics
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from pydoc_data.topics import topics

import numpy as np

from benchmarks import embedders
from benchmarks.cases import THREADS
from benchmarks.hub_models import BATCH_SIZES, EXPORT, USUAL, WEIGHTS, passages
from benchmarks.measures import print_tables
from plait.tasks import Classifier, Generator, Reranker
from plait.tools.bench.engines import median_time
from plait.tools.bench.rounds import median_ratio, take_turns

SST2 = "hf://distilbert/distilbert-base-uncased-finetuned-sst-2-english"
RERANKER = "hf://cross-encoder/ms-marco-MiniLM-L6-v2"
WRITER = "hf://HuggingFaceTB/SmolLM2-135M-Instruct"
REVIEWS, QUERIES, CANDIDATES = 500, 200, 10

# In an engine's process.
_call: Callable[[], np.ndarray]


def prose() -> list[str]:
    """Real text that is at hand: the paragraphs of Python's manual that hold no code."""
    found = (" ".join(each.split()) for text in topics.values() for each in text.split("\n\n"))
    words = (x for x in found if sum(c.isalpha() or c == " " for c in x) > 0.93 * len(x))
    return list(dict.fromkeys(x for x in words if len(x) > 150))


def reviews() -> list[str]:
    """Written by a small language model, so that some are mixed or neutral."""
    llm, opening = Generator(WRITER, precision="int8"), "My review of the film: it"
    streams = [llm.stream(opening, max_tokens=24, temperature=1, seed=n) for n in range(REVIEWS)]
    return ["It" + "".join(piece.text for piece in stream) for stream in streams]


def _prepare(engine: str, sizes: Sequence[int], **options: str) -> np.ndarray:
    global _call
    warnings.filterwarnings("ignore", "cut ")
    source = WEIGHTS if engine == "plait" else EXPORT
    encode = embedders.ENGINES[engine](source, THREADS, **options)
    calls = [partial(encode, passages(), size) for size in sizes]
    _call = min(calls, key=lambda call: min(median_time(call, 0) for _ in range(2)))
    return encode(prose()[:300], 32)


def _time(duration: float) -> float:
    return median_time(_call, duration)


def _neighbours(vectors: np.ndarray) -> list[set[int]]:
    return [set(row) for row in np.argsort(-vectors @ vectors.T)[:, 1:11].tolist()]


def embedding() -> Iterator[Sequence[object]]:
    yield "MiniLM-L6", "Seconds", "Plait's speed-up", "Mean cosine", "Shared top 10"
    peer = partial(_prepare, "onnxruntime", file="onnx/model_quantized.onnx")
    engines = {
        "Plait, int8": partial(_prepare, "plait", USUAL, precision="int8"),
        "Plait, float32": partial(_prepare, "plait", USUAL),
        "ONNX Runtime's int8, sorted batches of 32": partial(peer, USUAL),
        "ONNX Runtime's int8, at its fastest size of batch": partial(peer, BATCH_SIZES),
    }

    def turn(process: ProcessPoolExecutor, duration: float) -> float:
        return process.submit(_time, duration).result()

    context = multiprocessing.get_context("spawn")
    with ExitStack() as stack:
        processes = {name: stack.enter_context(ProcessPoolExecutor(1, context)) for name in engines}
        vectors = {name: processes[name].submit(engines[name]).result() for name in engines}
        times = take_turns({name: partial(turn, each) for name, each in processes.items()})
    exact = vectors["Plait, float32"]
    for name, found in vectors.items():
        shared = statistics.mean(map(len, map(set.intersection, *map(_neighbours, (exact, found)))))
        ratio = median_ratio(times[name], times["Plait, int8"])
        quality = f"{np.vecdot(found, exact).mean():.4f}", f"{shared / 10:.2f}"
        yield name, f"{statistics.median(times[name]):.2f}", f"{ratio:.2f}×", *quality


def agreement() -> Iterator[Sequence[object]]:
    yield "The same answer as in float32", "Cases", "Share"
    precisions, texts = ("f32", "int8"), prose()
    classifiers = [Classifier(SST2, precision=each) for each in precisions]
    for title, inputs in ("reviews", reviews()), ("prose without sentiment", texts[:REVIEWS]):
        labels = ([top.label for (top,) in each.classify(inputs)] for each in classifiers)
        yield f"SST-2 DistilBERT, {title}", len(inputs), f"{np.equal(*labels).mean():.1%}"
    # A query is a few words of one paragraph, and its candidates are that one and its neighbours.
    starts = np.linspace(0, len(texts) - CANDIDATES, QUERIES).astype(int)
    queries = (" ".join(texts[start + CANDIDATES // 2].split()[3:11]) for start in starts)
    pairs = [
        (query, passage)
        for query, start in zip(queries, starts, strict=True)
        for passage in texts[start : start + CANDIDATES]
    ]
    scores = (Reranker(RERANKER, precision=each).score(pairs) for each in precisions)
    best = (each.reshape(QUERIES, CANDIDATES).argmax(1) for each in scores)
    yield f"The reranker's best of {CANDIDATES} passages", QUERIES, f"{np.equal(*best).mean():.1%}"


if __name__ == "__main__":
    print_tables([embedding, agreement], __doc__)
