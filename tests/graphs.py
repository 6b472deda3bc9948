"""Random graphs that are rich in what rewrites look for, and a way to run a graph as it is."""

from contextlib import suppress

import numpy as np
from hypothesis import strategies as st

from plait import ModelError, ops
from plait.compiler.pipeline import Compiler
from plait.ir import F32, Module, Sizes, TensorType, Value, dims
from plait.runtime.interface import Interface
from plait.runtime.program import Program
from plait.support.options import Options
from tests.models import noise

N = dims.symbol("n")
SIZES = (1, 3)


def run(graph, inputs, backends=None, executor=None):
    """The results of a graph that no pass has touched."""
    compiler = Compiler(backends or [], Options(executor=executor))
    routine = compiler.routine(graph, compiler.policy)
    feeds = {value.name: array for value, array in zip(graph.inputs, inputs, strict=True)}
    names = tuple(f"y{i}" for i in range(len(graph.outputs)))
    interface = Interface(Module(graph, names), (), "it was not asked for")
    return Program(interface, routine, None, Options()).run(feeds)


def inputs_for(graph, size=3):
    sizes = Sizes({name: size for v in graph.inputs for n in v.shape for name in dims.symbols(n)})
    return [noise(*sizes.shape(v.shape), dtype=v.dtype, seed=i) for i, v in enumerate(graph.inputs)]


@st.composite
def graphs(draw, exact=False):
    """With `exact`, the steps include roundings, which magnify any change in the last bit."""
    b = ops.Builder()
    shapes = {"a": (N, 2, 3), "b": (2, 3), "c": (N, 3, 3)}
    inputs = [Value(TensorType(F32, shape), name=name) for name, shape in shapes.items()]
    values = list(inputs)

    def pick(*options):
        return draw(st.sampled_from(options))

    def keep(value):
        values.append(value)
        return value

    def operand():
        fill = b.constant(np.full(pick((), (1,), (1, 1, 1, 1)), pick(1, 0.5, 2, 0)), F32)
        return pick(fill, b.constant(noise(*pick((3,), (2, 1), (3, 1)))), *values[::-1])

    def axis(x):
        return pick(*reversed(range(x.rank)))

    def arithmetic(x):
        return b.apply(pick(ops.Mul(), ops.Add(), ops.Sub(), ops.Max()), x, operand())

    def transpose(x):
        return b.transpose(x, draw(st.permutations(range(x.rank))))

    def reshape(x):
        i = axis(x)
        merged = (*x.shape[:i], dims.product(x.shape[i : i + 2]), *x.shape[i + 2 :])
        return b.reshape(x, pick(merged, x.shape[::-1], (1, *x.shape)))

    def shuffle(x):
        return reshape(keep(transpose(keep(reshape(x)))))

    def gather(x):
        return b.apply(ops.Gather(axis(x)), x, b.constant(pick([0], [-1], [[0]], [0, 0])))

    def expand(x):
        return b.apply(ops.Expand(pick((1,), x.shape, (N, 1, 1))), x)

    def gelu(x):
        step = b.apply(ops.Erf(), x / pick(2**0.5, 1.5))
        return x * keep(step + pick(1, 2)) * 0.5

    def norm(x):
        centred = keep(x - b.apply(ops.ReduceMean((axis(x),)), x))
        variance = b.apply(ops.ReduceMean((axis(x),)), b.elementwise(ops.Pow(), centred, 2))
        return pick(centred, x) / b.sqrt(variance + 0.5)

    def attention(x):
        x = b.reshape(x, (1, *x.shape)) if x.rank < 2 else x
        keys = b.transpose_matrices(x * pick(0.5, -1, 0))
        scores = keep(x @ keys / pick(4, 1))
        if pick(False, True):
            scores = b.where(b.elementwise(ops.Less(), operand(), 0.7), scores, -9)
        scores = scores + operand() if pick(False, True) else scores
        return b.apply(ops.MatMul(), b.apply(ops.Softmax(axis(scores)), scores), x)

    def conv(x):
        x = b.apply(ops.Pad((0, pick(0, 1), 1), (0, 0, 0)), x, b.constant(pick(0, 1), F32))
        channels = x.shape[1] if isinstance(x.shape[1], int) else 1
        y = keep(b.apply(ops.Conv((ops.Sweep(2),)), x, b.constant(noise(3, channels, 2))))
        for step in (ops.Add(), ops.Mul(), ops.Add()):
            y = b.elementwise(step, y, pick(b.constant(noise(3, 1)), -2, operand()))
        return y

    def casts(x):
        for _ in range(2):
            x = b.cast(x, np.dtype(pick("f2", "f8", "i4", "i8", "?")))
        return b.cast(x, F32)

    steps = [arithmetic, transpose, reshape, shuffle, gather, expand]
    steps += [casts] if exact else [gelu, norm, attention, conv]
    for _ in range(draw(st.integers(1, 8))):
        count, checks = len(values), dict(b.checks)
        with suppress(ModelError), b.active():
            keep(pick(*steps[::-1])(pick(*values[::-1])))
        # A step stays only if it works for every size that the tests give to n.
        if any(check.failure(Sizes({"n": n})) for check in b.checks for n in SIZES):
            b.checks = checks
            del values[count:]
    return b.graph(inputs, [values[-1], *draw(st.lists(st.sampled_from(values), max_size=2))])
