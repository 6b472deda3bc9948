"""Times starts, new shapes, large batches and workers, and follows their memory."""

from __future__ import annotations

import compileall
import math
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import psutil

import plait
from benchmarks import inputs, zoo
from benchmarks.cases import THREADS, Case
from benchmarks.measures import check_agreement, print_tables, race
from benchmarks.table import CASES
from plait.ir import Array
from plait.tools.bench.engines import median_time
from plait.tools.bench.rounds import median_ratio, take_turns
from plait.tools.bench.standards import TOLERANCE
from tests.models import model, noise

STARTS = 7
STARTED = ("MiniLM-L6, 1×16", "ResNet-50, 1", "BERT-base, 1×128")
_PHONEMES = np.random.default_rng(0).integers(1, 100, (1, 20))
_seconds = partial(median_time, duration=0)


def _load(name: str, **options: object) -> plait.Model:
    return plait.load(zoo.model_path(name), threads=THREADS, **options)


def _after_pauses(call: Callable[[], object], duration: float) -> float:
    return statistics.median(
        time.sleep(0.002) or _seconds(call) for _ in range(int(duration / 0.002))
    )


class Start(NamedTuple):
    seconds: float
    peak_bytes: float
    result_size: float
    result_sum: float


def _first_result(engine: str, arguments: Sequence[object], cache: str) -> Start:
    command = [sys.executable, Path(__file__).with_name("first_result.py"), engine, *arguments]
    started = time.perf_counter()
    printed = subprocess.check_output(
        map(str, command), env=os.environ | {"PLAIT_CACHE_DIR": cache}
    )
    return Start(time.perf_counter() - started, *map(float, printed.split()))


def _piper_feeds() -> dict[str, Array]:
    """Without noise, so that all engines give the same sound."""
    scales = np.array([0, 1, 0], np.float32)
    return {"input": _PHONEMES, "input_lengths": np.array([_PHONEMES.size]), "scales": scales}


def _kokoro_feeds() -> dict[str, Array]:
    return {"input_ids": _PHONEMES, "style": 0.1 * noise(1, 256), "speed": np.ones(1, np.float32)}


def _starts(
    case: Case, engines: Mapping[str, str], compares_sums: bool = True
) -> tuple[dict[str, list[float]], dict[str, str]]:
    """The seconds and a table's cell, by title. Each round's engines share one new cache."""
    compileall.compile_dir(Path(plait.__file__).parent, quiet=1)  # As pip does when it installs.
    runs: dict[str, list[Start]] = {title: [] for title in engines}
    for _ in range(STARTS):
        with TemporaryDirectory() as folder:
            np.savez(feeds := Path(folder, "feeds.npz"), **case.feeds())
            arguments = zoo.model_path(case.model), feeds, THREADS
            for title, engine in engines.items():
                runs[title].append(_first_result(engine, arguments, folder))
    sizes = {run.result_size for each in runs.values() for run in each}
    sums = [run.result_sum for each in runs.values() for run in each]
    are_close = math.isclose(min(sums), max(sums), rel_tol=TOLERANCE)
    if len(sizes) > 1 or (compares_sums and not are_close):
        raise SystemExit(f"the results differ: their sizes are {sizes}, and their sums {sums}")
    seconds = {title: [run.seconds for run in each] for title, each in runs.items()}
    peaks = {title: max(run.peak_bytes for run in each) for title, each in runs.items()}
    return seconds, {t: f"{np.median(seconds[t]):.2f} s, {peaks[t] / 1e6:.0f} MB" for t in runs}


def start() -> Iterator[Sequence[object]]:
    """All the files are in the system's page cache."""
    titles = "Cached", "ONNX Runtime", "Cold", "OpenVINO"
    # In this order, so that the cold start fills the cache.
    engines = {"Cold": "plait", "OpenVINO": "openvino", "Cached": "plait", titles[1]: "onnxruntime"}
    yield "Process to first result", *titles, "Cached / ONNX Runtime", "Cold / OpenVINO"
    for case in (case for case in CASES if case.label in STARTED):
        seconds, cells = _starts(case, engines)
        ratios = (median_ratio(*map(seconds.get, pair)) for pair in (titles[:2], titles[2:]))
        yield case.label, *map(cells.get, titles), *(f"{ratio:.2f}" for ratio in ratios)


def speech_start() -> Iterator[Sequence[object]]:
    """Graphs of thousands of nodes, with hundreds of distinct kernels."""
    engines = {"Cold": "plait", "Cached": "plait", "ONNX Runtime": "onnxruntime"}
    yield "Process to first sound", *engines, "Cold / ONNX Runtime", "Cached / ONNX Runtime"
    for case in Case("piper", "Piper", _piper_feeds), Case("kokoro", "Kokoro", _kokoro_feeds):
        # On a made-up voice, Kokoro's sound differs even between ONNX Runtime's own settings.
        seconds, cells = _starts(case, engines, compares_sums=case.model != "kokoro")
        *ours, theirs = seconds.values()
        yield case.label, *cells.values(), *(f"{median_ratio(each, theirs):.2f}" for each in ours)


def new_shapes() -> Iterator[Sequence[object]]:
    yield "First call at a new shape, less the second", "Median, ms", "95th percentile, ms"
    loaded, extra = _load("minilm"), []
    loaded.run(inputs.text(4, 64))
    for batch, length in ((batch, length) for length in range(4, 54) for batch in (1, 2, 3)):
        call = partial(loaded.run, inputs.text(batch, length))
        extra.append(1e3 * (_seconds(call) - _seconds(call)))
    yield f"MiniLM-L6, {len(extra)} shapes", *(f"{ms:.2f}" for ms in np.percentile(extra, [50, 95]))


def many_shapes() -> Iterator[Sequence[object]]:
    yield "Random shapes of the OCR detector", "Resident, MB", "Mappings"
    loaded, process = _load("ocr-detection"), psutil.Process()
    (image,) = inputs.images(1, 448, 448).values()
    sizes = [(h, w) for h in range(32, 449) for w in range(32, 449) if max(-h % 32, -w % 32) < 4]
    for count, (height, width) in enumerate(np.random.default_rng(0).permutation(sizes)[:2000], 1):
        loaded(image[..., :height, :width])
        if count in (1, 250, 500, 1000, 1500, 2000):
            mappings = len(process.memory_maps(grouped=False))
            yield f"{count:,}", f"{process.memory_info().rss / 1e6:.0f}", mappings


def batches() -> Iterator[Sequence[object]]:
    """Working memory is the arenas of all the shards that run at once."""
    yield "ResNet-50, batch", "Images per second", "Relative to 16", "Shards", "Working memory, MB"
    (images,) = inputs.images(16).values()
    feeds = {rows: {"pixel_values": np.resize(images, (rows, 3, 224, 224))} for rows in (16, 256)}
    models = {rows: _load("resnet50") for rows in feeds}
    check_agreement({"logits": models[rows](**feeds[rows])[-16:]} for rows in feeds)
    # The same number of images makes a turn of each.
    calls = {rows: partial(models[rows].run, feeds[rows]) for rows in feeds}
    times = take_turns(
        {
            str(rows): lambda _, rows=rows: sum(_seconds(calls[rows]) for _ in range(256 // rows))
            for rows in feeds
        }
    )
    for rows, seconds in zip(feeds, times.values(), strict=True):
        report = models[rows].explain(feeds[rows]).to_dict()
        cut, ratio = report["batch"], median_ratio(times["16"], seconds)
        shards = f"{cut['shards']} of {cut['shard_size']}, {cut['at_once']} at once"
        memory = report["arena_bytes"] * cut["at_once"] / 1e6
        rate = 256 / statistics.median(seconds)
        yield rows, f"{rate:.1f}", f"{ratio:.2f}", shards, f"{memory:.1f}"


def workers() -> Iterator[Sequence[object]]:
    yield "One call", "In process, ms", "Through a worker, ms", "Added, µs", "Ratio"

    def row(label: str, here: list[float], there: list[float]) -> Sequence[object]:
        added = 1e6 * statistics.median(np.subtract(there, here))
        medians = (f"{1e3 * statistics.median(each):.3f}" for each in (here, there))
        return label, *medians, f"{added:.0f}", f"{median_ratio(there, here):.2f}"

    small = model("y = Tanh(x + z)", x="float32[n, 16]", z="float32[n, 16]")
    cases = [
        ("Two inputs of 16 floats", small, {"x": noise(1, 16), "z": noise(1, 16)}),
        ("ResNet-50, 1", zoo.model_path("resnet50"), inputs.images(1)),
    ]
    for label, source, feeds in cases:
        plait.load(source)  # So that both come from the cache.
        models = [plait.load(source, threads=THREADS, workers=count) for count in (0, 1)]
        calls = {str(count): partial(each.run, feeds) for count, each in enumerate(models)}
        yield row(label, *race(calls).values())
        if source is small:
            timers = {name: partial(_after_pauses, call) for name, call in calls.items()}
            yield row("The same, after a pause of 2 ms", *take_turns(timers).values())


if __name__ == "__main__":
    print_tables([start, speech_start, new_shapes, many_shapes, batches, workers], __doc__)
