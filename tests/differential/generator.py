"""From a seed to a case."""

import random
from dataclasses import replace

from tests.differential.case import Case, Settings
from tests.differential.draft import Draft
from tests.differential.families import FAMILIES


def generate(seed, family="plain"):
    chance = random.Random(seed)
    while not FAMILIES[family].suits(case := _drawn(chance, seed, family)):
        pass
    return case


def _drawn(chance, seed, family):
    d = Draft(chance, FAMILIES[family])
    d.grow(d.pick(1, 2, 2, 2, 3, 3, 4, 6))
    read = {name for step in d.steps for name in step.mentions - set(map(str, step.results))}
    results = [x for step in d.steps for x in step.results]
    outputs = tuple(x for x in results if x.name not in read or d.maybe(0.12))
    if d.maybe(0.05):
        outputs += tuple(d.inputs[:1])
    settings = Settings(
        target=d.pick(0, 0, 1, 2),
        threads=d.pick(1, 2, 3),
        half_vectors=d.maybe(),
        dots=d.maybe(0.8),
        small_cache=d.maybe(0.3),
        fine_grain=d.maybe(),
        batch_size=d.pick(None, None, 1, 2),
        executor=d.pick(None, None, None, "dataflow", "parallel"),
        special=d.family.edges and d.maybe(0.35),
    )
    outlier = d.pick(*d.family.outliers) if d.family.outliers else None
    graph = tuple(d.inputs), d.weights, tuple(d.steps), outputs
    return pruned(Case(*graph, settings, seed, family, outlier))


def pruned(case):
    """Without what its outputs do not need."""
    needed, steps = {x.name for x in case.outputs}, []
    for step in reversed(case.steps):
        if any(x.name in needed for x in step.results):
            needed |= step.mentions
            steps.insert(0, step)
    inputs = tuple(x for x in case.inputs if x.name in needed)
    weights = {name: array for name, array in case.weights.items() if name in needed}
    return replace(case, inputs=inputs, weights=weights, steps=tuple(steps))
