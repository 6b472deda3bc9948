"""What `iterator.stats()` tells."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

from plait.data.node import StageNode
from plait.data.stage import Run
from plait.data.tuning.estimates import consumed
from plait.support.text_tables import size, table


@dataclass(frozen=True)
class StageStats:
    """The times are the stage's own, for each element that it has made."""

    name: str
    elements: int
    wall_seconds: float
    cpu_seconds: float
    element_bytes: int
    consumed_per_element: float
    parallelism: int  # With 1, it may be the consumer's own thread.
    buffer_size: int  # Zero for a synchronous stage.
    held_by_gil: bool
    seconds_per_output: float  # Its time in each of the pipeline's outputs, over its parallelism.


@dataclass(frozen=True)
class Stats:
    """Printing it gives a table. `bottleneck` is a stage's name, or `"consumer"`."""

    stages: tuple[StageStats, ...]
    bottleneck: str | None
    buffered_bytes: int
    peak_buffered_bytes: int

    def __str__(self) -> str:
        def row(stage: StageStats) -> list[object]:
            times = (f"{1e3 * t:.3f}" for t in (stage.wall_seconds, stage.cpu_seconds))
            notes = ["the bottleneck"] * (stage.name == self.bottleneck)
            notes += ["held by the GIL: try map(processes=True)"] * stage.held_by_gil
            measured = stage.elements, *times, size(stage.element_bytes)
            chosen = stage.parallelism, stage.buffer_size
            return [stage.name, *measured, *chosen, "; ".join(notes)]

        titles = ["stage", ">elements", ">ms", ">CPU ms", ">size", ">parallelism", ">buffer", ""]
        ending = "; the consumer is the bottleneck" * (self.bottleneck == "consumer")
        held = f"{size(self.buffered_bytes)} buffered, and at most {size(self.peak_buffered_bytes)}"
        return f"{table(titles, map(row, self.stages))}\n{held}{ending}"


def stats_of(run: Run, root: StageNode, consumer: StageNode) -> Stats:
    stages, seen = [], Counter[str]()
    for stage in _stages(root, 1):
        seen[stage.name] += 1
        stages.append(
            replace(stage, name=f"{stage.name} #{n}") if (n := seen[stage.name]) > 1 else stage
        )
    times = {stage.name: stage.seconds_per_output for stage in stages}
    times["consumer"] = consumer.wall / max(consumer.made, 1)
    bottleneck = max(times, key=times.__getitem__) if any(times.values()) else None
    return Stats(tuple(stages), bottleneck, max(round(run.buffered), 0), round(run.most_buffered))


def _stages(node: StageNode, times: float) -> Iterator[StageStats]:
    for child in node.children():
        yield from _stages(child, times * consumed(node, child))
    count, parallelism = max(node.made, 1), max(node.threads, 1)
    cpu = node.wall * node.knobs.cores if node.knobs and node.knobs.cores else node.cpu
    yield StageStats(
        node.label,
        node.made,
        node.wall / count,
        cpu / count,
        round(node.size),
        consumed(node, node.input) if node.input else 0,
        parallelism,
        node.threads + node.buffer if node.threads else 0,
        node.is_held_by_gil,
        times * node.wall / count / parallelism,
    )
