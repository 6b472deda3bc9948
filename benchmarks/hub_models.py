"""A model as it is published: embedding passages, starting, and attention over long texts."""

from __future__ import annotations

import compileall
import math
import os
import statistics
import subprocess
import sys
import time
import warnings
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download, snapshot_download
from tokenizers import Tokenizer

import plait
from benchmarks import embedders, inputs
from benchmarks.cases import THREADS
from benchmarks.measures import Call, print_tables, race_apart
from plait.tools.bench.engines import median_time
from plait.tools.bench.rounds import median_ratio
from plait.tools.bench.standards import TOLERANCE
from tests.models import model, noise

WEIGHTS, EXPORT = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
SOURCES = {"plait": WEIGHTS, "onnxruntime": EXPORT, "sentence_transformers": WEIGHTS}
LIBRARY = "sentence-transformers"
PASSAGES, STARTS = 300, 9
# A peer runs at the usual size of a batch, and also at the fastest of these.
USUAL, BATCH_SIZES = (32,), (2, 4, 8, 16, 32)


def passages() -> list[str]:
    """Their lengths are log-normal, and a few pass the model's limit."""
    words, random = inputs.SENTENCES.read_text("utf-8").split(), np.random.default_rng(0)
    counts = np.ceil(random.lognormal(3.95, 0.8, PASSAGES)).astype(int)
    return [" ".join(random.choice(words, count)) for count in counts]


def _embedding(engine: str, sizes: Sequence[int]) -> Call:
    warnings.filterwarnings("ignore", "cut ")
    encode, texts = embedders.ENGINES[engine](SOURCES[engine], THREADS), passages()
    calls = [partial(encode, texts, size) for size in sizes]
    return min(calls, key=lambda call: min(median_time(call, 0) for _ in range(2)))


def _attention(engine: str, heads: int, length: int, size: int) -> Call:
    tensors = [noise(1, heads, length, size, seed=seed) for seed in range(3)]
    if engine == "plait":
        types = dict.fromkeys("qkv", f"float32[b, {heads}, n, {size}]")
        source = model("y = Attention(q, k, v, is_causal=1)", opset=23, **types)
        return partial(plait.load(source, threads=THREADS, strict=True), *tensors)
    import torch

    torch.set_num_threads(THREADS)
    fused = partial(torch.nn.functional.scaled_dot_product_attention, is_causal=True)
    return lambda: fused(*map(torch.from_numpy, tensors)).numpy()


def embedding() -> Iterator[Sequence[object]]:
    tokenizer = Tokenizer.from_file(hf_hub_download(WEIGHTS, "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.enable_truncation(embedders.LIMIT)
    mean = statistics.mean(map(len, tokenizer.encode_batch(passages())))
    title = f"MiniLM-L6, {PASSAGES} passages of {mean:.0f} tokens on average"
    yield title, "Seconds", "Plait's speed-up"
    engines = {"Plait": partial(_embedding, "plait", USUAL)}
    for peer, engine in ("ONNX Runtime", "onnxruntime"), (LIBRARY, "sentence_transformers"):
        engines[f"{peer}, sorted batches of 32"] = partial(_embedding, engine, USUAL)
        engines[f"{peer}, at its fastest size of batch"] = partial(_embedding, engine, BATCH_SIZES)
    times = race_apart(engines)
    for name, seconds in times.items():
        ratio = f"{median_ratio(seconds, times['Plait']):.2f}×" if name != "Plait" else ""
        yield name, f"{statistics.median(seconds):.2f}", ratio


def attention() -> Iterator[Sequence[object]]:
    yield "Causal attention, seconds", "Plait", "PyTorch", "Speed-up"
    for heads, length, size in (8, 8192, 64), (4, 8192, 128), (12, 1024, 64):
        engines = {e: partial(_attention, e, heads, length, size) for e in ("plait", "torch")}
        ours, theirs = race_apart(engines).values()
        seconds = (f"{statistics.median(each):.3f}" for each in (ours, theirs))
        label = f"{length:,} tokens, {heads} heads of {size}"
        yield label, *seconds, f"{median_ratio(theirs, ours):.2f}×"


def _first_result(engine: str, source: str, cache: str) -> tuple[float, float]:
    command = [sys.executable, embedders.__file__, engine, source, str(THREADS)]
    started = time.perf_counter()
    printed = subprocess.check_output(command, env=os.environ | {"PLAIT_CACHE_DIR": cache})
    return time.perf_counter() - started, float(printed)


def start() -> Iterator[Sequence[object]]:
    """All the files are downloaded, and in the system's page cache."""
    compileall.compile_dir(Path(plait.__file__).parent, quiet=1)  # As pip does when it installs.
    # In this order, so that the cold start fills the cache.
    engines = {"Cold": "plait", LIBRARY: "sentence_transformers"}
    engines |= {"Cached": "plait", "ONNX Runtime": "onnxruntime"}
    yield "First result, seconds", *engines, f"Cold / {LIBRARY}", "Cached / ONNX Runtime"
    wanted = ["*.json", "model.safetensors", "onnx/model.onnx"]
    folders = {
        engine: snapshot_download(name, allow_patterns=wanted[: 2 + (name == EXPORT)])
        for engine, name in SOURCES.items()
    }
    for label, sources in ("From a folder", folders), ("By name, asking the hub", SOURCES):
        runs: list[Any] = []
        for _ in range(STARTS):
            with TemporaryDirectory() as cache:
                runs.append([_first_result(e, sources[e], cache) for e in engines.values()])
        seconds, sums = np.array(runs).T
        if not math.isclose(sums.min(), sums.max(), rel_tol=TOLERANCE):
            raise SystemExit(f"the results differ: {sums}")
        ratios = (f"{median_ratio(*seconds[i : i + 2]):.2f}" for i in (0, 2))
        yield label, *(f"{np.median(each):.2f}" for each in seconds), *ratios


if __name__ == "__main__":
    print_tables([embedding, start, attention], __doc__)
