"""Mixes models, shapes, threads and errors for ten minutes, and fails if the process grows."""

from __future__ import annotations

import argparse
import gc
import random
import statistics
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache

import numpy as np
import psutil

import plait
import plait.data
from benchmarks import inputs, zoo
from plait.tools.bench.agreement import relative_error
from plait.tools.bench.engines import Tensors

CALLERS, PERIODS = 3, 10
# The first periods fill the caches. From then on, so much growth counts as flat.
SETTLING, SLACK = 2, {"MB": 25, "threads": 2, "descriptors": 0, "mappings": 40}

_text, _page = cache(lambda: inputs.text(8, 96)), cache(lambda: inputs.printed(2, 256, 256))
_image = cache(lambda: inputs.images(6))
FEEDS: dict[str, Callable[[random.Random], Tensors]] = {
    "minilm": lambda r: _cut(_text(), r.randint(1, 8), r.randint(2, 96)),
    "mobilenetv2": lambda r: _cut(_image(), r.randint(1, 6)),
    "ocr-detection": lambda r: _cut(
        _page(), r.randint(1, 2), 3, *r.choices(range(32, 257, 32), k=2)
    ),
    "silero": lambda r: inputs.silero_chunk(),
}


def _cut(feeds: Tensors, *sizes: int) -> Tensors:
    return {name: x[tuple(map(slice, sizes))] for name, x in feeds.items()}


class Soak:
    def __init__(self) -> None:
        self.paths = {name: zoo.model_path(name) for name in FEEDS}
        self.models = {name: plait.load(path) for name, path in self.paths.items()}
        self.calls, self._counting = 0, threading.Lock()

    def work(self, seed: int, end: float) -> None:
        r = random.Random(seed)
        while time.monotonic() < end:
            name = r.choice(list(FEEDS))
            feeds, model = FEEDS[name](r), self.models[name]
            expected = model.run(feeds)
            acts = [self.reload, self.in_a_worker, self.fail, self.pipe, self.repeat]
            found = r.choices(acts, [4, 0.5, 10, 10, 75])[0](name, feeds, r)
            if max(relative_error(found[key], y) for key, y in expected.items()) > 1e-4:
                raise SystemExit(f"{name} gave two different results")
            with self._counting:
                self.calls += 2

    def repeat(self, name: str, feeds: Tensors, r: random.Random) -> Tensors:
        return self.models[name].run(feeds)

    def reload(self, name: str, feeds: Tensors, r: random.Random) -> Tensors:
        with plait.load(self.paths[name], threads=r.randint(1, 4)) as model:
            return model.run(feeds)

    def in_a_worker(self, name: str, feeds: Tensors, r: random.Random) -> Tensors:
        with plait.load(self.paths[name], workers=1) as model:
            return model.run(feeds)

    def fail(self, name: str, feeds: Tensors, r: random.Random) -> Tensors:
        with suppress(plait.DeadlineError):
            self.models[name].run(feeds, timeout=0.001)
        with suppress(plait.InputError):
            self.models[name].run({key: np.ravel(x)[:1] for key, x in feeds.items()})
        return self.repeat(name, feeds, r)

    def pipe(self, name: str, feeds: Tensors, r: random.Random) -> Tensors:
        """The iterator is abandoned while its threads are at work."""
        dataset = plait.data.from_items([feeds] * 3).map(dict).infer(self.models[name]).prefetch(1)
        return next(iter(dataset))


def levels() -> dict[str, float]:
    gc.collect()
    process = psutil.Process()
    return {
        # Pages of the cache's files come and go as the system pleases.
        "MB": (process.memory_info().rss - process.memory_info().shared) / 1e6,
        "threads": process.num_threads(),
        "descriptors": process.num_fds(),
        "mappings": len(process.memory_maps(grouped=False)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=10)
    seconds, soak, history = parser.parse_args().minutes * 60 / PERIODS, Soak(), []
    print(f"| Minute | Calls | {' | '.join(SLACK)} |\n|--:|--:|" + "--:|" * len(SLACK))
    with ThreadPoolExecutor(CALLERS) as callers:
        for period in range(PERIODS):
            seeds, end = range(period * CALLERS, (period + 1) * CALLERS), time.monotonic() + seconds
            list(callers.map(soak.work, seeds, [end] * CALLERS))
            time.sleep(1)  # For abandoned pipelines to stop.
            history.append(levels())
            cells = " | ".join(f"{level:.0f}" for level in history[-1].values())
            print(f"| {(period + 1) * seconds / 60:.0f} | {soak.calls} | {cells} |", flush=True)
    for name, slack in SLACK.items():
        settled = [each[name] for each in history[SETTLING:]]
        if (growth := statistics.median(settled[-3:]) - statistics.median(settled[:3])) > slack:
            raise SystemExit(f"it grew by {growth:.0f} {name}")


if __name__ == "__main__":
    main()
