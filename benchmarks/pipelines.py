"""Times the input pipeline beside fixed settings and other loaders, and `plait run` on text."""

from __future__ import annotations

import math
import multiprocessing
import statistics
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import psutil
from PIL import Image

import plait.data
from benchmarks import inputs, loaders, zoo
from benchmarks.measures import print_tables
from plait.tools.bench.rounds import median_ratio

SECONDS, SCREENING_SECONDS, ROUNDS = 10, 1, 7
THREADS = (1, 2, 4, 8, 16, 32, 64)
# The share of a run after which each read takes 50 ms, and whether the images feed a model.
WORKLOADS = {
    "Local files": (math.inf, False),
    "50 ms for each read": (0, False),
    "Local, then slow": (0.5, False),
    "Feeding ResNet-50": (math.inf, True),
}
MAX_LENGTH = 128

Loader = Callable[[loaders.Storage, plait.Model | None], Iterable[Any]]


def _rate(load: Loader, paths: Sequence[str], workload: str, seconds: float) -> float:
    """Images per second, from before the pipeline is built."""
    share, feeds_model = WORKLOADS[workload]
    model = plait.load(zoo.model_path("resnet50")) if feeds_model else None
    start = time.time()
    for count, _ in enumerate(load(loaders.Storage(paths, start + share * seconds), model), 1):
        if (elapsed := time.time() - start) >= seconds:
            return count * loaders.BATCH / elapsed
    raise AssertionError("the images ran out")


def _peer_rate(name: str, *arguments: Any) -> float:
    return _rate(loaders.PEERS[name](), *arguments)


def images() -> Iterator[Sequence[object]]:
    """Short runs find the best fixed setting, which then takes turns with the tuner."""
    algorithms = "hill_climb", "gradient_descent"
    yield "Images per second", "Best fixed setting", *algorithms, *loaders.PEERS
    fixed: dict[str, Loader] = {}
    for count in THREADS:
        fixed[f"pool of {count}"] = partial(loaders.in_thread_pool, threads=count)
        for decoders in {2, count}:
            fixed[f"Plait, {count} and {decoders}"] = partial(
                loaders.in_plait, readers=count, decoders=decoders
            )
    with TemporaryDirectory() as folder:
        (pixels,) = inputs.images(16, 375, 500).values()
        paths = [f"{folder}/{number}.jpg" for number in range(len(pixels))]
        for path, image in zip(paths, (pixels * 0.225 + 0.45) * 255, strict=True):
            Image.fromarray(image.transpose(1, 2, 0).astype(np.uint8)).save(path, quality=90)
        for workload in WORKLOADS:
            short = {
                name: _rate(load, paths, workload, SCREENING_SECONDS)
                for name, load in fixed.items()
            }
            finalists = sorted(short, key=short.__getitem__)[-3:]
            best = max(finalists, key=lambda name: _rate(fixed[name], paths, workload, SECONDS / 3))
            tuned = (partial(loaders.in_plait, algorithm=name) for name in algorithms)
            runners = [fixed[best], *tuned]
            rounds = [
                [_rate(load, paths, workload, SECONDS) for load in runners] for _ in range(ROUNDS)
            ]
            theirs, *ours = zip(*rounds, strict=True)
            cells = [f"{statistics.median(theirs):.0f} ({best})"]
            cells += (
                f"{statistics.median(each):.0f} ({median_ratio(each, theirs):.2f}×)"
                for each in ours
            )
            for name in loaders.PEERS:
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                    cells.append(
                        f"{process.submit(_peer_rate, name, paths, workload, SECONDS).result():.0f}"
                    )
            yield workload, *cells


def overhead() -> Iterator[Sequence[object]]:
    """The time of three more stages of one kind, over three."""
    yield "Stage", "µs for each element"
    count = 100_000

    def seconds(dataset: plait.data.Dataset) -> float:
        start = time.perf_counter()
        deque(dataset, 0)
        return time.perf_counter() - start

    source = plait.data.from_items(range(1, count + 1))
    stages = {
        "filter": lambda d: d.filter(abs),
        "map, on the consumer's thread": lambda d: d.map(abs, parallelism=1),
        "map, tuned": lambda d: d.map(abs),
        "map, on 2 threads": lambda d: d.map(abs, parallelism=2),
        "map, on 16 threads": lambda d: d.map(abs, parallelism=16),
        "prefetch": lambda d: d.prefetch(),
    }
    for label, stage in stages.items():
        extra = statistics.median(
            seconds(stage(stage(stage(source)))) - seconds(source) for _ in range(ROUNDS)
        )
        yield label, f"{1e6 * extra / count / 3:.1f}"


def _measured(*command: object) -> tuple[float, float]:
    """A whole process's seconds, and its peak of resident bytes."""
    start, peak = time.perf_counter(), 0
    with psutil.Popen([sys.executable, *map(str, command)]) as process:
        while process.poll() is None:
            peak = max(peak, process.memory_info().rss)
            time.sleep(0.05)
        if process.returncode:
            raise SystemExit(f"{command} failed")
        return time.perf_counter() - start, peak


def embedding() -> Iterator[Sequence[object]]:
    """Texts of 3 to 150 words, most of them short. Plait's program is in its cache."""
    yield "`plait run`, embedding with MiniLM", "Whole process, s", "Peak, MB"
    words, random = inputs.SENTENCES.read_text("utf-8").split(), np.random.default_rng(0)
    lengths = np.clip(random.lognormal(2.8, 0.8, 50_000), 3, 150).astype(int)
    lines = [" ".join(random.choice(words, length)) + "\n" for length in lengths]
    plait.load(model := zoo.model_path("minilm"))
    with TemporaryDirectory() as folder:
        texts = Path(folder, "texts.txt")
        for count in (5_000, 50_000):
            texts.write_text("".join(lines[:count]), "utf-8")
            flags = "--pool", "mean", "--normalize", "--max-length", MAX_LENGTH
            ours = Path(folder, f"{count}.parquet")
            seconds, peak = _measured("-m", "plait", "run", model, texts, *flags, "-o", ours)
            yield f"{count:,} texts", f"{seconds:.1f}", f"{peak / 1e6:.0f}"


if __name__ == "__main__":
    print_tables([images, overhead, embedding], __doc__)
