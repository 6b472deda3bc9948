"""Generating text from GGUF against llama.cpp built for this machine, and from ONNX."""

from __future__ import annotations

import compileall
import multiprocessing
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

import plait
from benchmarks import generators
from benchmarks.cases import THREADS
from benchmarks.language_files import SMOLLM, onnx_folder, path_of, source
from benchmarks.measures import print_tables
from plait.backends.registry import start as start_backend
from plait.support.options import Options
from plait.tools.bench.rounds import PAUSE, median_ratio

FILES = [(size, kind) for size in SMOLLM for kind in ("Q4_0", "Q8_0", "Q4_K_M")]
FILES += [("1B", "Q4_K_M")]
ROUNDS, PROMPT, LONG_PROMPT, DECODED = 5, 256, 2048, 32
# Real text, of more than a prompt's tokens.
TEXT = " ".join((Path(__file__).parents[1] / "LICENSE").read_text("utf-8").split())[:2500]
# llama.cpp runs in both of its ways, and the faster counts.
PLAIT, PEERS = ("plait", {}), [("llama.cpp", {"flash_attn": each}) for each in (False, True)]

# In an engine's process.
_engine: Any


def _load(name: str, path: Path, options: dict[str, Any]) -> None:
    global _engine
    _engine = generators.ENGINES[name](str(path), THREADS, **options)


def _call(method: str, *arguments: Any) -> Any:
    return getattr(_engine, method)(*arguments)


def _seconds(prompt: list[int], count: int) -> tuple[float, float]:
    return generators.seconds(_engine, prompt, count)


def _started(
    stack: ExitStack, path: Path, name: str, options: dict[str, Any]
) -> Callable[..., Any]:
    """A function that calls others in the engine's own process."""
    process = stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
    process.submit(_load, name, path, options).result()
    return lambda *call: time.sleep(PAUSE) or process.submit(*call).result()


def _prompt(seed: int, length: int = PROMPT) -> list[int]:
    return np.random.default_rng(seed).integers(100, 49_000, length).tolist()


def _divergence(expected: np.ndarray, found: np.ndarray) -> float:
    p, q = (x - x.max(-1, keepdims=True) for x in (expected, found))
    p, q = (x - np.log(np.exp(x).sum(-1, keepdims=True)) for x in (p, q))
    return float((np.exp(p) * (p - q)).sum(-1, dtype=float).mean())


@cache
def _original(size: str) -> tuple[list[int], np.ndarray]:
    """The text's tokens, and their logits from transformers in float32."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokens = AutoTokenizer.from_pretrained(source(size))(TEXT)["input_ids"]
    model = AutoModelForCausalLM.from_pretrained(source(size), dtype=torch.float32)
    with torch.no_grad():
        return tokens, model(torch.tensor([tokens])).logits[0].numpy()


def accuracy() -> Iterator[Sequence[object]]:
    """The random model has no float32 original, so there Plait is held to llama.cpp."""
    yield "KL divergence from float32", "Plait", "llama.cpp", "Ratio"
    tokens, exact = _original("135M")[0], {size: _original(size)[1] for size in SMOLLM}
    for size, kind in FILES:
        with ExitStack() as stack:
            peer = "llama.cpp", {"logits_all": True, "context": 1024}
            engines = [_started(stack, path_of(size, kind), *each) for each in (PLAIT, peer)]
            if any(engine(_call, "tokenize", TEXT) != tokens for engine in engines):
                raise SystemExit("the tokens differ")
            count = None if size in exact else 64
            ours, theirs = (engine(_call, "logits", tokens[:count]) for engine in engines)
        if size in exact:
            ours, theirs = (_divergence(exact[size], each) for each in (ours, theirs))
            yield f"{size} {kind}", f"{ours:.4f}", f"{theirs:.4f}", f"{ours / theirs:.2f}"
        else:
            yield f"{size} {kind}, from llama.cpp", f"{_divergence(theirs, ours):.4f}", "", ""


def speed() -> Iterator[Sequence[object]]:
    titles = "Prompt", "Decoding", "Decoding at 2,048"
    yield "Tokens a second: Plait, llama.cpp", *titles, "Share of memory's bandwidth"
    all_ratios = []
    for size, kind in FILES:
        path = path_of(size, kind)
        with ExitStack() as stack:
            engines = [_started(stack, path, *each) for each in (PLAIT, *PEERS)]
            short = [[e(_seconds, _prompt(n), DECODED) for e in engines] for n in range(ROUNDS + 1)]
            prompt = _prompt(0, LONG_PROMPT)
            long = [[e(_seconds, prompt, DECODED)[1] for e in engines] for _ in range(ROUNDS + 1)]
        bandwidth = start_backend("cpu", Options(threads=THREADS)).roofline().bytes_per_second
        first, decoding = np.array(short[1:]).T
        cells, ratios = [], []
        for ours, *peers in first / PROMPT, decoding, np.array(long[1:]).T:
            theirs = min(peers, key=np.median)
            ratios.append(median_ratio(theirs, ours))
            cells.append(
                f"{1 / np.median(ours):.0f}, {1 / np.median(theirs):.0f}: {ratios[-1]:.2f}×"
            )
        all_ratios.append(ratios)
        share = path.stat().st_size / np.median(decoding[0]) / bandwidth
        yield f"{size} {kind}", *cells, f"{share:.0%}"
    means = map(statistics.geometric_mean, zip(*all_ratios, strict=True))
    yield "Geometric mean", *(f"{mean:.2f}×" for mean in means), ""


def onnx() -> Iterator[Sequence[object]]:
    """The ratios are to the faster of the two peers."""
    named = {
        "ONNX Runtime": ("session", {"module": "onnxruntime"}),
        "onnxruntime-genai": ("genai", {}),
        "Generator": PLAIT,
        "plait.ort": ("session", {"module": "plait.ort"}),
    }
    yield "Tokens a second, in int4", *named
    lengths = PROMPT + (DECODED + 1) * (np.arange(ROUNDS + 1) - (ROUNDS + 1) // 2)
    for size in SMOLLM:
        tokens, exact = _original(size)
        with ExitStack() as stack:
            engines = [_started(stack, onnx_folder(size), *each) for each in named.values()]
            losses = [_divergence(exact, engines[n](_call, "logits", tokens)) for n in (0, 2, 3)]
            # No length comes twice, since plait.ort would remember its plan.
            prompts = [_prompt(n, length) for n, length in enumerate(lengths)]
            times = [[e(_seconds, prompt, DECODED) for e in engines] for prompt in prompts]
        yield f"{size}, KL divergence", f"{losses[0]:.4f}", "", *(f"{x:.4f}" for x in losses[1:])
        first, decoding = np.array(times[1:]).T
        for title, seconds in ("prompt", first / lengths[1:]), ("decoding", decoding):
            best, cells = (
                min(seconds[:2], key=np.median),
                [f"{1 / np.median(x):.0f}" for x in seconds],
            )
            ours = (f"{cells[n]}: {median_ratio(best, seconds[n]):.2f}×" for n in (2, 3))
            yield f"{size}, {title}", *cells[:2], *ours


def concurrency() -> Iterator[Sequence[object]]:
    yield "Tokens a second, after short prompts", "One request", "Eight at once", "Ratio"
    for size, kind in FILES[0], FILES[-1]:
        engine = generators.Plait(str(path_of(size, kind)), THREADS)

        def rate(requests: int, seed: int, engine: generators.Plait = engine) -> float:
            streams = [engine.tokens(_prompt(8 * seed + n, 8), 64) for n in range(requests)]
            with ThreadPoolExecutor(requests) as threads:
                start = time.perf_counter()
                return sum(map(len, threads.map(list, streams))) / (time.perf_counter() - start)

        one, eight = np.array([[rate(1, 2 * n), rate(8, 2 * n + 1)] for n in range(ROUNDS)]).T
        medians = (f"{np.median(each):.0f}" for each in (one, eight))
        yield f"{size} {kind}", *medians, f"{median_ratio(eight, one):.2f}×"


def _first_token(engine: str, path: Path, cache: str) -> tuple[float, float]:
    command = [sys.executable, generators.__file__, engine, str(path), str(THREADS)]
    started = time.perf_counter()
    printed = subprocess.check_output(command, env=os.environ | {"PLAIT_CACHE_DIR": cache})
    return time.perf_counter() - started, float(printed)


def start() -> Iterator[Sequence[object]]:
    compileall.compile_dir(Path(plait.__file__).parent, quiet=1)  # As pip does when it installs.
    engines = {"Cold": "plait", "Cached": "plait", "llama.cpp": "llama.cpp"}
    yield "Process to first token", "File, MB", *engines, "Cold / llama.cpp", "Cached / llama.cpp"
    for size, kind in FILES[0], FILES[5], FILES[-1]:
        path, runs = path_of(size, kind), []
        for _ in range(ROUNDS):
            with TemporaryDirectory() as cache:
                runs.append([_first_token(engine, path, cache) for engine in engines.values()])
        seconds, peaks = np.array(runs).T
        pairs = zip(seconds, peaks, strict=True)
        cells = (f"{np.median(s):.2f} s, {max(p) / 1e6:.0f} MB" for s, p in pairs)
        ratios = (f"{median_ratio(each, seconds[2]):.2f}" for each in seconds[:2])
        yield f"{size} {kind}", f"{path.stat().st_size / 1e6:.0f}", *cells, *ratios


if __name__ == "__main__":
    print_tables([accuracy, speed, onnx, concurrency, start], __doc__)
