"""A random model as plain data, which can be shrunk, printed and turned into ONNX.

Steps are lines in the notation of `tests.models`. A symbolic size is the tuple of its values in
the case's calls.
"""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import onnx

from tests.models import model

CALLS = 2
SPECIAL = [np.nan, np.inf, -np.inf, 0.0, -0.0, 1.0, -1.0, 0.5, -2.5]
OUTLIERS = (-9999.0, 1e6, 1e20)
HALVES = ("float16", "bfloat16")


def kind_of(dtype):
    return "f" if dtype in HALVES else np.dtype(dtype).kind


def symbol(size):
    return "n" + "_".join(map(str, size))


def in_call(shape, call):
    return tuple(n if isinstance(n, int) else n[call] for n in shape)


class Tensor(NamedTuple):
    name: str
    dtype: str
    shape: tuple | None  # None if data decides it.

    def __str__(self):
        return self.name

    @property
    def rank(self):
        return len(self.shape)

    @property
    def kind(self):
        return kind_of(self.dtype)

    @property
    def declaration(self):
        sizes = (str(n) if isinstance(n, int) else symbol(n) for n in self.shape)
        return f"{self.dtype}[{', '.join(sizes)}]"


class Region(NamedTuple):
    """An attribute that is a graph. Its step names it by a string."""

    name: str
    parameters: tuple
    steps: tuple
    outputs: tuple


class Step(NamedTuple):
    text: str
    results: tuple
    regions: tuple = ()

    @property
    def mentions(self):
        inner = (step.mentions for region in self.regions for step in region.steps)
        return set(re.findall(r"\b[vW]\d+\b", self.text)).union(*inner)


@dataclass(frozen=True)
class Settings:
    target: int = 0  # Among those that the host runs, counted round.
    threads: int = 1
    half_vectors: bool = False
    dots: bool = True
    small_cache: bool = False
    fine_grain: bool = False  # Whether even small steps are cut up and shared among threads.
    batch_size: int | None = None
    executor: str | None = None
    special: bool = False  # Whether the inputs hold NaN, infinity and the integers' limits.
    calls: tuple = tuple(range(CALLS))


@dataclass(frozen=True)
class Case:
    inputs: tuple
    weights: dict
    steps: tuple
    outputs: tuple
    settings: Settings = field(default_factory=Settings)
    seed: int = 0
    family: str = "plain"
    outlier: float | None = None  # One element of one input. All other floats are then near 1.

    def model(self):
        return _model(self.inputs, self.steps, self.outputs, self.weights)

    def all_steps(self):
        return _nested(self.steps)

    def feeds(self, call):
        feeds = {
            x.name: filled(
                np.random.default_rng([self.seed, call, int(x.name[1:])]),
                in_call(x.shape, call),
                x.dtype,
                self.settings.special,
            )
            for x in self.inputs
        }
        if self.outlier:
            _plant(np.random.default_rng([self.seed, call]), feeds.values(), self.outlier)
        return feeds

    def __str__(self):
        lines = [f"{x}: {x.declaration}" for x in self.inputs]
        for name, array in self.weights.items():
            shown = f" = {array.tolist()}" if array.size < 9 else ""
            lines.append(f"{name}: {array.dtype}{list(array.shape)}{shown}")
        lines += [f"outlier: {self.outlier}"] * bool(self.outlier)
        return "\n".join([*lines, *_lines(self.steps, self.outputs), str(self.settings)])


def filled(rng, shape, dtype, special=False):
    kind = kind_of(dtype)
    if kind == "b":
        return np.asarray(rng.random(shape) < 0.6)
    if kind == "f":
        array, odd = np.array(rng.standard_normal(shape), dtype), np.array(SPECIAL, dtype)
        # The check that inputs are left unchanged takes a NaN in bfloat16 for a change.
        odd = odd[1:] if dtype == "bfloat16" else odd
    else:
        array = np.array(rng.integers(-9 if kind == "i" else 0, 20, shape), dtype)
        odd = np.array([np.iinfo(dtype).min, np.iinfo(dtype).max, 0], dtype)
    if special and array.size:
        # They are few, since a sum that takes one in says little about its other terms.
        count = rng.integers(0, 5)
        array.flat[rng.integers(0, array.size, count)] = rng.choice(odd, count)
    return array


def _plant(rng, arrays, outlier):
    floats = [x for x in arrays if x.dtype.kind == "f" and x.size]
    for x in floats:
        x[...] = 1 + x / 10
    if floats:
        # Every element is as likely as any other, so the outlier seldom lands in a bias.
        sizes = np.array([x.size for x in floats])
        x = floats[rng.choice(len(floats), p=sizes / sizes.sum())]
        x.flat[rng.integers(x.size)] = outlier


def _nested(steps):
    for step in steps:
        yield step
        for region in step.regions:
            yield from _nested(region.steps)


def _model(inputs, steps, outputs, weights):
    tensors = {x.name: x.declaration for x in inputs} | weights
    source = model("\n".join(step.text for step in steps), **tensors)
    source.graph.output.extend(onnx.ValueInfoProto(name=x.name) for x in outputs)
    regions = {region.name.encode(): region for step in steps for region in step.regions}
    for node in source.graph.node if regions else ():
        for attribute in node.attribute:
            if region := regions.get(attribute.s):
                attribute.CopyFrom(onnx.helper.make_attribute(attribute.name, _graph(region)))
    return source


def _graph(region):
    def own(name):
        """The notation numbers unnamed values afresh in each graph."""
        return f"{region.name}_{name}" if re.fullmatch(r"[ct]\d+", name) else name

    graph = _model((), region.steps, region.outputs, {}).graph
    graph.input.extend(onnx.ValueInfoProto(name=x.name) for x in region.parameters)
    for constant in graph.initializer:
        constant.name = own(constant.name)
    for node in graph.node:
        node.input[:], node.output[:] = list(map(own, node.input)), list(map(own, node.output))
    return graph


def _lines(steps, outputs):
    for step in steps:
        for region in step.regions:
            yield f"def {region.name}({', '.join(map(str, region.parameters))}):"
            yield from (f"    {line}" for line in _lines(region.steps, region.outputs))
        yield step.text
    yield f"return {', '.join(map(str, outputs))}"
