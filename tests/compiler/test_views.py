"""Concatenations and slices between clusters."""

from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import plait
from plait import ops
from plait.compiler import views
from plait.ir import F32, TensorType, Value
from plait.support.options import EXECUTORS
from tests.backends.fakes import Fake, install
from tests.compiler.test_partition import random_backends
from tests.graphs import inputs_for, run
from tests.models import assert_agree, model, noise, run_onnxruntime

X = noise(1, 8, 1024)


def spy(monkeypatch):
    """A backend that notes the arrays of each run."""
    backend, seen = Fake("spy"), []
    compile_cluster = backend.compile

    def compile_and_watch(cluster):
        executable = compile_cluster(cluster)
        bind = executable.bind
        executable.bind = lambda sizes: lambda *call: seen.append(call[:2]) or bind(sizes)(*call)
        return executable

    monkeypatch.setattr(backend, "compile", compile_and_watch)
    install(monkeypatch, backend)
    return seen


@pytest.mark.parametrize("executor", EXECUTORS)
def test_producers_write_into_the_result(monkeypatch, executor):
    seen, source = (
        spy(monkeypatch),
        model("y = Concat(Sin(x), Cos(x), axis=1)", x="float32[1,n,1024]"),
    )
    y = plait.load(source, pin={"Sin": "spy", "Cos": "spy"}, executor=executor)(X)
    assert_agree([y], run_onnxruntime(source, {"x": X}))
    written = [array for _, outputs in seen for array in outputs]
    assert len(written) == 2 and all(array.base is y for array in written)


def test_a_part_is_read_in_place(monkeypatch):
    text = "a, b = Split(x, axis=1, num_outputs=2); y1 = Sin(b); y2 = Exp(a)"
    seen, source = spy(monkeypatch), model(text, x="float32[1,8,1024]")
    assert_agree(plait.load(source, pin={"Sin": "spy"})(X), run_onnxruntime(source, {"x": X}))
    (((part,), _),) = seen
    assert np.shares_memory(part, X)


@st.composite
def patchworks(draw):
    """Parts and wholes of each other, with many readers."""
    b = ops.Builder()
    values = [x := Value(TensorType(F32, (2, 16)), name="x")]
    some = st.integers(0, 5).map(lambda back: values[max(len(values) - 1 - back, 0)])
    for _ in range(draw(st.integers(1, 20))):
        first = draw(some)
        match draw(st.sampled_from(["join", "part", "sine", "sine"])):
            case "join" if first.shape[0] < 50:
                values.append(b.apply(ops.Concat(0), first, draw(some)))
            case "part" if first.shape[0] > 1:
                values.append(
                    b.apply(ops.Slice(0, draw(st.integers(0, 1)), first.shape[0] - 1), first)
                )
            case _:
                values.append(b.apply(ops.Sin(), b.elementwise(ops.Add(), first, len(values))))
    return b.graph([x], [values[-1], *draw(st.lists(st.sampled_from(values), max_size=3))])


@pytest.mark.long
@settings(max_examples=300)
@given(patchworks(), st.data())
def test_any_patchwork_gives_the_reference_result(graph, data):
    backends, inputs = random_backends(graph, data), inputs_for(graph)
    expected = run(graph, inputs)
    with patch.object(views, "_LEAST_BYTES", 0):
        for executor in EXECUTORS:
            found = run(graph, inputs, backends, executor)
            assert_agree(found, expected)
            assert not any(
                np.shares_memory(a, b) for i, a in enumerate(found) for b in found[:i] + inputs
            )
