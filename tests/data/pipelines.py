"""Random pipelines of integers, each with a plain Python twin."""

import random
import time
from itertools import chain

from hypothesis import strategies as st

from plait import data
from plait.data.tuning.tuner import Tuner


def jittery(x):
    if random.random() < 0.2:
        time.sleep(0.0003)
    return 3 * x + 1


def several(x):
    return [10 * x + i for i in range(x % 4)]


def in_turns(lists, cycle, block):
    """A list that has ended gives its place to the next, and its turn to its neighbour."""
    waiting, result = map(iter, lists), []
    lanes = [next(waiting, None) for _ in range(cycle)]
    while any(lanes):
        for number, lane in enumerate(lanes):
            for _ in range(block if lane else 0):
                if (x := next(lane, None)) is None:
                    lanes[number] = next(waiting, None)
                    break
                result.append(x)
    return result


def sums(xs, size):
    return [sum(xs[i : i + size]) for i in range(0, len(xs), size)]


def nested(x, p):
    return data.from_items(several(x)).map(int, parallelism=p)


# Each takes a dataset, a small number and a parallelism; and then a list and the same number.
STAGES = {
    "map": (lambda d, n, p: d.map(jittery, parallelism=p), lambda xs, n: [3 * x + 1 for x in xs]),
    "filter": (
        lambda d, n, p: d.filter(lambda x: x % 5 != n),
        lambda xs, n: [x for x in xs if x % 5 != n],
    ),
    "flat_map": (lambda d, n, p: d.flat_map(several), lambda xs, n: [*chain(*map(several, xs))]),
    "nested": (
        lambda d, n, p: d.flat_map(lambda x: nested(x, p)),
        lambda xs, n: [*chain(*map(several, xs))],
    ),
    "interleave": (
        lambda d, n, p: d.interleave(lambda x: nested(x, 1), n, n % 3 + 1, parallelism=p),
        lambda xs, n: in_turns(map(several, xs), n, n % 3 + 1),
    ),
    "batch": (lambda d, n, p: d.batch(n).map(lambda b: int(b.sum()), parallelism=1), sums),
    "unbatch": (lambda d, n, p: d.batch(n).unbatch().map(int, parallelism=1), lambda xs, n: xs),
    "repeat": (lambda d, n, p: d.repeat(n % 3), lambda xs, n: xs * (n % 3)),
    "take": (lambda d, n, p: d.take(9 * n), lambda xs, n: xs[: 9 * n]),
    "skip": (lambda d, n, p: d.skip(n), lambda xs, n: xs[n:]),
    "shard": (lambda d, n, p: d.shard(n, n // 2), lambda xs, n: xs[n // 2 :: n]),
    "prefetch": (lambda d, n, p: d.prefetch(p), lambda xs, n: xs),
}
# These give an order of their own.
REORDERING = {
    "shuffle": lambda d, n, p: d.shuffle(2 * n - 1, seed=n),
    "bucket": lambda d, n, p: (
        d.bucket_by_length(lambda x: x % 7, [0, 4], n).unbatch().map(int, parallelism=1)
    ),
}
UNORDERED = {
    "overtaking map": lambda d, n, p: d.map(jittery, parallelism=p, ordered=False),
    "overtaking interleave": lambda d, n, p: d.interleave(
        lambda x: map(jittery, several(x)), n, parallelism=p, ordered=False
    ),
}
BUILDERS = {name: build for name, (build, _) in STAGES.items()} | REORDERING | UNORDERED
parallelisms = st.sampled_from([1, 2, 5, data.AUTOTUNE])


def recipes(names):
    return st.tuples(
        st.integers(0, 24),
        st.lists(st.tuples(st.sampled_from(sorted(names)), st.integers(1, 4)), max_size=4),
    )


def build(recipe, parallelism):
    dataset = data.from_items(range(recipe[0]))
    for name, number in recipe[1]:
        dataset = BUILDERS[name](dataset, number, parallelism)
    return dataset


def expected(recipe):
    items = list(range(recipe[0]))
    for name, number in recipe[1]:
        items = STAGES[name][1](items, number)
    return items


def fickle(tuner: Tuner):
    """In place of its `run`: other settings, all the time."""
    while not tuner.is_dismissed.wait(0.0002):
        with tuner._run.lock:
            for node in tuner._root.tree():
                if node.knobs and node.knobs.threads is None:
                    node.threads, node.buffer = random.choice([0, 0, 1, 4]), random.choice([1, 6])
            for background in list(tuner._run.backgrounds):
                background.recruit()
