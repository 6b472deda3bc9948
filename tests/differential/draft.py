"""A graph under construction, to which moves add steps that are valid in every call."""

import math
from itertools import count

import numpy as np

from plait import ModelError
from plait.frontends import import_model
from plait.ir import BOX, Sizes, dims
from tests.differential.case import CALLS, Case, Step, Tensor, filled, in_call, kind_of, symbol

MOST_ELEMENTS, MOST_AXES = 60_000, 5
# Around the widths of vectors and tiles.
SIZES = (1, 1, 2, 2, 3, 3, 4, 4, 5, 6, 7, 8, 9, 12, 15, 16, 17, 24, 31, 33, 40, 65)


class Unfit(Exception):
    """The move does not suit the values that it drew."""


def largest(shape):
    return max(math.prod(max(n, 1) for n in in_call(shape, call)) for call in range(CALLS))


class Draft:
    def __init__(self, chance, family, outer=None):
        self.chance, self.family, self.steps = chance, family, []
        # The type in which layers compute.
        self.float = outer.float if outer else family.draw_float(chance)
        self.dtypes = [self.float if each == "float" else each for each in family.dtypes]
        self.depth = outer.depth + 1 if outer else 0
        self.values = list(outer.values) if outer else []
        self.inputs, self.weights = (outer.inputs, outer.weights) if outer else ([], {})
        self.known, self.numbers = (outer.known, outer.numbers) if outer else ({}, count())

    def pick(self, *options):
        return self.chance.choice(options)

    def maybe(self, probability=0.5):
        return self.chance.random() < probability

    def size(self, choices=SIZES, symbolic=0.25):
        def one(empty):
            return 0 if self.family.edges and self.maybe(empty) else self.pick(*choices)

        return tuple(one(0.06) for _ in range(CALLS)) if self.maybe(symbolic) else one(0.015)

    def axis(self, x):
        """Counted from either end."""
        self.require(x.rank)
        return self.chance.randrange(-x.rank, x.rank)

    def require(self, condition):
        if not condition:
            raise Unfit

    def name(self, letter="v"):
        return f"{letter}{next(self.numbers)}"

    def declare(self, dtype, shape):
        x = Tensor(self.name(), dtype, tuple(shape))
        self.known[x.name] = x
        return x

    def input(self, dtype, shape):
        self.require(largest(shape) <= MOST_ELEMENTS)
        self.inputs.append(x := self.declare(dtype, shape))
        return x

    def weight(self, dtype, shape, scale=None):
        self.require(all(isinstance(n, int) for n in shape) and largest(shape) <= MOST_ELEMENTS)
        rng = np.random.default_rng(self.chance.getrandbits(32))
        array = filled(rng, shape, dtype, special=self.family.edges and self.maybe(0.04))
        return self.constant(np.asarray(array * scale, dtype) if scale else array)

    def constant(self, array):
        self.weights[name := self.name("W")] = array
        return Tensor(name, array.dtype.name, array.shape)

    def codes(self, dtype, shape, low=None, high=None):
        """A weight of integers from `low` to `high`, which by default are the type's limits."""
        self.require(all(isinstance(n, int) for n in shape) and largest(shape) <= MOST_ELEMENTS)
        rng, limits = np.random.default_rng(self.chance.getrandbits(32)), np.iinfo(dtype)
        ends = limits.min if low is None else low, limits.max if high is None else high
        return self.constant(np.asarray(rng.integers(*ends, shape, dtype, endpoint=True)))

    def operand(self, dtype, shape, scale=None):
        """Of exactly this type: a value that the graph has already, a weight or an input."""
        same = [x for x in self.values if (x.dtype, x.shape) == (dtype, tuple(shape))]
        if same and self.maybe(0.6):
            return self.pick(*same)
        if all(isinstance(n, int) for n in shape) and self.maybe(0.7):
            return self.weight(dtype, shape, scale)
        return self.input(dtype, shape)

    def partner(self, x, dtype=None):
        """A value that broadcasts with x."""
        dtype = dtype or x.dtype
        others = [y for y in self.values if y.dtype == dtype and _broadcast(x.shape, y.shape)]
        if others and self.maybe(0.4):
            return self.pick(*others)
        shape = [n if self.maybe(0.6) else 1 for n in x.shape[self.pick(0, 0, 0, 1, 2, 9) :]]
        shape = [self.size(SIZES[:9]) if n == 1 and self.maybe(0.15) else n for n in shape]
        return self.operand(dtype, shape)

    def value(self, kinds="biuf", ranks=range(MOST_AXES + 1), dtype=None):
        """Most often the newest that fits, so that chains form."""
        fits = [
            x
            for x in self.values
            if x.kind in kinds and x.rank in ranks and dtype in (None, x.dtype)
        ]
        if fits:
            return fits[-1] if self.maybe(0.7) else self.pick(*fits)
        dtypes = [each for each in self.dtypes if kind_of(each) in kinds]
        self.require(dtype or dtypes)
        dtype = dtype or self.pick(*dtypes)
        rank = self.pick(*ranks, *(rank for rank in (2, 3, 3, 4) if rank in ranks))
        shape = [self.size(SIZES[: 22 if rank < 4 else 17]) for _ in range(rank)]
        self.values.append(x := self.input(dtype, shape))
        return x

    def add(self, expression, results=1, regions=()):
        """The importer, given this step alone, tells whether it is valid and what it gives."""
        outputs = tuple(Tensor(self.name(), "", None) for _ in range(results))
        step = Step(f"{', '.join(map(str, outputs))} = {expression}", outputs, regions)
        reads = sorted(step.mentions - _defined(step))
        inputs = [self.known[name] for name in reads if name in self.known]
        weights = {name: self.weights[name] for name in reads if name in self.weights}
        try:
            graph = import_model(Case(inputs, weights, (step,), outputs).model()).graph
        except ModelError:
            raise Unfit from None
        symbolic = {n for x in inputs for n in x.shape if isinstance(n, tuple)}
        calls = [{symbol(n): n[call] for n in symbolic} for call in range(CALLS)]
        self.require(not any(_fails(check, call) for check in graph.checks for call in calls))
        typed = tuple(
            Tensor(x.name, y.dtype.name, _shape(y, calls))
            for x, y in zip(outputs, graph.outputs, strict=True)
        )
        usable = [x for x in typed if x.shape is not None]
        self.require(all(largest(x.shape) <= MOST_ELEMENTS and x.rank <= MOST_AXES for x in usable))
        self.require(self.family.edges or all(map(_is_filled, usable)))
        self.known.update({x.name: x for x in usable})
        self.values += usable
        self.steps.append(step._replace(results=typed))
        return typed[0]

    def grow(self, moves):
        for _ in range(30 * moves):
            steps, values = len(self.steps), len(self.values)
            try:
                self.pick(*self.family.moves)(self)
            except Unfit:
                del self.steps[steps:], self.values[values:]
            else:
                if not (moves := moves - 1):
                    return


def _defined(step):
    names = {x.name for x in step.results}
    for region in step.regions:
        names.update((x.name for x in region.parameters), *map(_defined, region.steps))
    return names


def _is_filled(x):
    return all(all(in_call(x.shape, call)) for call in range(CALLS))


def _broadcast(first, second):
    return all(m == n or 1 in (m, n) for m, n in zip(first[::-1], second[::-1], strict=False))


def _fails(check, call):
    return set(dims.symbols(check.excess)) <= call.keys() and check.failure(Sizes(call))


def _shape(value, calls):
    if value.type == BOX or any(set(dims.symbols(n)) - calls[0].keys() for n in value.shape):
        return None
    return tuple(
        n if isinstance(n, int) else tuple(Sizes(call)(n) for call in calls) for n in value.shape
    )
