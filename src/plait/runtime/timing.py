"""The measurements behind measured placement."""

from __future__ import annotations

import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import cache
from itertools import pairwise
from typing import TypeVar

import numpy as np

from plait.backends.device import HOST, Device
from plait.ir import DType
from plait.runtime.vm.steps import ClusterStep
from plait.runtime.vm.trace import Span
from plait.support.call_context import CallContext

Key = TypeVar("Key")

ROUNDS = 7
# A challenger must beat the default by this factor, which is more than timings wander.
MARGIN = 1.03
_TRACES = 5
_TURN_SECONDS = 0.01
# The threads of the last turn may spin for this long. Calls meanwhile are not timed.
_SETTLING_SECONDS = 0.002


def race(runners: Mapping[Key, Callable[[], object]]) -> dict[Key, float]:
    """The seconds of a call of each. They take turns, so that the machine's drift falls on all."""
    rounds = [{name: _turn(run) for name, run in runners.items()} for _ in range(ROUNDS)]
    # Times relative to their round's are steadier than the times themselves.
    paces = [statistics.geometric_mean(times.values()) for times in rounds]
    return {
        name: statistics.median(paces)
        * statistics.median(times[name] / pace for times, pace in zip(rounds, paces, strict=True))
        for name in runners
    }


def _turn(run: Callable[[], object]) -> float:
    _repeat(run, _SETTLING_SECONDS)
    return statistics.median(_repeat(run, _TURN_SECONDS))


def _repeat(run: Callable[[], object], seconds: float) -> list[float]:
    marks = [time.perf_counter()]
    while marks[-1] - marks[0] < seconds:
        run()
        marks.append(time.perf_counter())
    return [end - start for start, end in pairwise(marks)]


def strand_seconds(
    run: Callable[[CallContext], object], context: CallContext
) -> dict[tuple[int, str], float]:
    """By strand and backend. Each runs amid the others, on the data that they really give it."""
    traces: list[dict[tuple[int, str], float]] = [defaultdict(float) for _ in range(_TRACES)]
    for seconds in traces:
        run(context.probed(root := Span(wants_kernels=False)))
        for span in root.inner:
            if isinstance(step := span.step, ClusterStep):
                seconds[step.strand, step.where] += span.seconds
    return {key: statistics.median(seconds[key] for seconds in traces) for key in traces[0]}


def transfer_timer() -> Callable[..., float]:
    """A function that times the move of a tensor between two devices, once for each kind."""

    @cache
    def seconds(source: Device, target: Device, shape: tuple[int, ...], dtype: DType) -> float:
        if source is target:
            return 0
        tensor = source.upload(np.zeros(shape, dtype))

        def move() -> None:
            target.upload(tensor if source is HOST else source.download(tensor))
            target.synchronise()

        return min(_repeat(move, _SETTLING_SECONDS))

    return seconds
