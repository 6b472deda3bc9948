"""Times placement, boundaries, executors, the partitioner and loading, and sizes the arena."""

from __future__ import annotations

import statistics
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial

import numpy as np

import plait
from benchmarks import growth, zoo
from benchmarks.cases import THREADS
from benchmarks.measures import check_agreement, print_tables, race
from benchmarks.table import CASES
from plait import ops
from plait.backends.registry import start
from plait.compiler.partition import partition
from plait.compiler.scheduling import schedule
from plait.ir import F32, TensorType, Value
from plait.runtime.vm.arena import Arena
from plait.runtime.vm.plan import Placement
from plait.support.options import Options
from plait.tools.bench.engines import PLAIT, Job
from plait.tools.bench.rounds import median_ratio, take_turns
from plait.tools.bench.worker import Worker
from tests.models import model, noise

BACKENDS = ("onnxruntime", "openvino", "cpu")
LINKS = 100


def placement() -> Iterator[Sequence[object]]:
    """Each plan has a process of its own. The order of preference is the worst for these models."""
    yield "Model", *(f"{name}, ms" for name in (*BACKENDS, "measured")), "Measured / best"
    choices = {name: Options((name,), threads=THREADS) for name in BACKENDS}
    choices["measured"] = Options(BACKENDS, threads=THREADS, placement="measured")
    for case in CASES:
        job = partial(Job, zoo.model_path(case.model), case.feeds(), {})
        with ExitStack() as stack:
            workers = {name: stack.enter_context(Worker(PLAIT)) for name in choices}
            check_agreement(workers[name].load(job(choices[name])) for name in choices)
            times = take_turns({name: worker.time for name, worker in workers.items()})
        ratio = max(median_ratio(times["measured"], times[name]) for name in BACKENDS)
        medians = (f"{1e3 * statistics.median(seconds):.2f}" for seconds in times.values())
        yield case.label, *medians, f"{ratio:.2f}"


def boundaries() -> Iterator[Sequence[object]]:
    """A chain of tiny nodes on two backends in turn. Plait's share leaves out their execution."""
    yield "Chain of tiny nodes", "µs for each boundary", "Plait's share"
    links = "".join(f"x{i + 1} = Tanh(Neg(x{i}))\n" for i in range(LINKS))
    source, feeds = model(f"{links}y = Abs(x{LINKS})", x0="float32[16]"), {"x0": noise(16)}
    whole = plait.load(source, threads=THREADS)
    for other in ("onnxruntime", "openvino", "reference"):
        cut = plait.load(source, threads=THREADS, pin={"Neg": other})
        cut.warmup(feeds)
        count = len(cut.explain(feeds).to_dict()["clusters"]) - 1
        times = race({"whole": partial(whole.run, feeds), "cut": partial(cut.run, feeds)})
        extra = statistics.median(np.subtract(times["cut"], times["whole"]))
        clusters = cut.profile(feeds).to_dict()["clusters"]
        theirs = statistics.median(c["execution_ms"] for c in clusters if c["backend"] == other)
        each = 1e6 * extra / count
        # Each of their clusters has two boundaries.
        yield f"cpu and {other}", f"{each:.1f}", f"{each - 1e3 * theirs / 2:.1f}"


def executors() -> Iterator[Sequence[object]]:
    yield "Two branches of four products, one thread each", "ms", "Speed-up"
    weights = {f"W{i}": noise(512, 512, seed=i) / np.float32(22) for i in range(8)}
    branch = "Relu(Relu(Relu(x @ W{}) @ W{}) @ W{}) @ W{}"
    text = f"y = {branch.format(*range(4))} + {branch.format(*range(4, 8))}"
    source, feeds = model(text, x="float32[256, 512]", **weights), {"x": noise(256, 512)}
    names = ("linear", "dataflow", "parallel")
    times = race(
        {name: partial(plait.load(source, threads=1, executor=name).run, feeds) for name in names}
    )
    for name, seconds in times.items():
        speedup = median_ratio(times["linear"], seconds)
        yield name, f"{1e3 * statistics.median(seconds):.2f}", f"{speedup:.2f}×"


def arena() -> Iterator[Sequence[object]]:
    yield "Model", "Arena, MB", "Peak of live bytes, MB", "Ratio"
    for case in CASES:
        with plait.load(zoo.model_path(case.model), threads=THREADS) as loaded:
            (cluster,) = loaded.profile(case.feeds()).to_dict()["clusters"]
        size, live = cluster["arena_bytes"], cluster["live_bytes"]
        yield case.label, f"{size / 1e6:.2f}", f"{live / 1e6:.2f}", f"{size / live:.2f}"


def partitioning() -> Iterator[Sequence[object]]:
    """With the arena's plan. Each node reads the last and any other, on one of three backends."""
    yield "Nodes", "Clusters", "Seconds", "µs for each node"
    backends = [start("reference", Options()) for _ in range(3)]
    for count in (1_000, 10_000, 100_000):
        random, b = np.random.default_rng(0), ops.Builder()
        values = [Value(TensorType(F32, (4,)), name="x")]
        for fraction in random.random(count):
            values.append(b.apply(ops.Add(), values[-1], values[int(fraction * len(values))]))
        graph = b.graph(values[:1], values[-1:])
        homes = zip(graph.nodes, random.integers(3, size=count), strict=True)
        placements = {node: Placement(backends[home]) for node, home in homes}
        started = time.perf_counter()
        plan = schedule(graph, partition(graph, placements))
        Arena(plan, in_order=True).layout({})
        seconds = time.perf_counter() - started
        yield f"{count:,}", f"{len(plan.tasks):,}", f"{seconds:.2f}", f"{1e6 * seconds / count:.0f}"


def loading() -> Iterator[Sequence[object]]:
    """To the first result, in CPU time. Each load has a process of its own, and no cache."""
    yield "Graph", "1,000 nodes, s", "10,000, s", "Ratio", "1,000, MB", "10,000, MB", "Ratio"
    for label, build in growth.SHAPES.items():
        contents = [build(nodes).SerializeToString() for nodes in (1_000, 10_000)]
        with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
            seconds, memory = zip(*pool.map(growth.cost_of_loading, contents), strict=True)
        row: list[object] = [label]
        for few, many in (seconds, np.divide(memory, 1e6)):
            row += f"{few:.1f}", f"{many:.1f}", f"{many / few:.1f}"
        yield row


if __name__ == "__main__":
    print_tables([placement, boundaries, executors, arena, partitioning, loading], __doc__)
