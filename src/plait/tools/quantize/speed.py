"""Times the float model and the quantised one, in turns."""

from __future__ import annotations

import statistics
import time
from collections.abc import Mapping

from plait.ir import Array
from plait.model import Model
from plait.tools.bench import rounds


def timed(original: Model, quantised: Model, feeds: Mapping[str, Array]) -> dict[str, float]:
    models = original, quantised
    for model in models:
        model.warmup(feeds)
    turns = [[_seconds(model, feeds) for model in models] for _ in range(rounds.ROUNDS)]
    before, after = (1000 * statistics.median(each) for each in zip(*turns, strict=True))
    speedup = statistics.median(first / second for first, second in turns)
    return {"float_ms": before, "int8_ms": after, "speedup": speedup}


def _seconds(model: Model, feeds: Mapping[str, Array]) -> float:
    start, calls = time.perf_counter(), 0
    while not calls or time.perf_counter() - start < rounds.TURN:
        model.run(feeds)
        calls += 1
    return (time.perf_counter() - start) / calls
