"""What a second thread gains, beside a loop of multiply-adds, and what too many threads cost."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial

import plait
from benchmarks import zoo
from benchmarks.measures import check_agreement, print_tables
from benchmarks.table import CASES
from plait.backends.cpu.roofline import measure_flops
from plait.backends.cpu.target import chosen_target
from plait.tools.bench.engines import median_time
from plait.tools.bench.rounds import median_ratio, take_turns

LARGE = ("32x128", "bert", "vit", "resnet-50", "ocr")


def scaling() -> Iterator[Sequence[object]]:
    yield "Model", "Two threads over one", "The loop's gain", "Share of that", "Four over two"
    for case in (case for case in CASES if any(map(case.matches, LARGE))):
        feeds, calls = case.feeds(), {}
        for threads in (1, 2, 4):
            model = plait.load(zoo.model_path(case.model), strict=True, threads=threads)
            model.warmup(feeds)
            calls[str(threads)] = partial(model.run, feeds)
        check_agreement(call() for call in calls.values())
        timers = {name: partial(median_time, call) for name, call in calls.items()}
        loops = {f"loop {n}": partial(_seconds_per_flop, n) for n in (1, 2)}
        times = take_turns(timers | loops)
        gain, limit = median_ratio(times["1"], times["2"]), median_ratio(*map(times.get, loops))
        crowding = median_ratio(times["4"], times["2"]) - 1
        yield case.label, f"{gain:.2f}×", f"{limit:.2f}×", f"{gain / limit:.0%}", f"{crowding:+.0%}"


def _seconds_per_flop(threads: int, duration: float) -> float:
    return 1 / measure_flops(chosen_target(), threads)


if __name__ == "__main__":
    print_tables([scaling], __doc__)
