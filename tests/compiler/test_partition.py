"""The partitioner, on random graphs with random support."""

import sys
from graphlib import TopologicalSorter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from plait import UnsupportedError, ops
from plait.backends.device import CHANNELS_LAST, HOST
from plait.backends.reference import ReferenceBackend
from plait.compiler.partition import partition, without_slivers
from plait.compiler.placement import Policy
from plait.compiler.scheduling import schedule
from plait.compiler.strands import strands
from plait.frontends.onnx import import_model
from plait.ir import F32, Graph, Node, TensorType, Value, verify
from plait.runtime.vm.plan import Transfer
from plait.support.options import EXECUTORS, Options
from tests.backends.fakes import Fake, Remote
from tests.graphs import graphs, inputs_for, run
from tests.models import assert_agree, model, noise


def cut(graph, *backends):
    return partition(graph, Policy(backends).place(graph))


def shown(clusters):
    """Each cluster's backend, and its source nodes' op types."""
    return [
        f"{c.backend.name if c.backend else 'host'}: "
        + " ".join(node.sources[0].op_type for node in c.nodes)
        for c in clusters
    ]


def without(*names):
    return Fake("fast", lambda node: node.op.name not in names), Fake("slow")


@st.composite
def tangles(draw):
    """Wide graphs, with many paths that part and meet, and sizes that data decides."""
    b = ops.Builder()
    values = [x := Value(TensorType(F32, (3, 4)), name="x")]
    for _ in range(draw(st.integers(1, 25))):
        first, second = (draw(st.sampled_from(values)) for _ in range(2))
        op = draw(st.sampled_from([ops.Add(), ops.Sub(), ops.Max(), ops.Sin(), ops.Iota(0)]))
        if isinstance(op, ops.Iota):
            some = b.cast(b.elementwise(ops.Less(), first, 0), np.dtype(np.int64))
            (count,) = b.read_sizes(b.apply(ops.ReduceSum((0, 1)), some), signed=False)
            total = b.apply(ops.ReduceSum((0,)), b.apply(ops.Iota(count)))
            values.append(b.apply(ops.Add(), second, b.cast(total, F32)))
        else:
            values.append(b.apply(op, *([first] if isinstance(op, ops.Sin) else [first, second])))
    return b.graph([x], [values[-1], *draw(st.lists(st.sampled_from(values), max_size=4))])


def random_backends(graph, data):
    supported = {node: data.draw(st.sets(st.sampled_from("ab"))) | {"c"} for node in graph.nodes}
    devices = {name: data.draw(st.sampled_from([HOST, HOST, Remote(name)])) for name in "abc"}
    return [Fake(n, lambda node, n=n: n in supported[node], devices[n]) for n in "abc"]


@settings(max_examples=200)
@given(graphs() | tangles(), st.data())
def test_no_path_leaves_a_cluster_and_comes_back(graph, data):
    backends = random_backends(graph, data)
    placements = Policy(tuple(backends)).place(graph)
    clusters = partition(graph, placements)
    owners = {node: i for i, cluster in enumerate(clusters) for node in cluster.nodes}
    assert sum(len(cluster.nodes) for cluster in clusters) == len(owners) == len(graph.nodes)
    earlier = {i: set() for i in range(len(clusters))}
    for node in graph.nodes:
        assert clusters[owners[node]].backend is placements[node].backend
        earlier[owners[node]] |= {owners[v.node] for v in node.inputs if v.node} - {owners[node]}
    TopologicalSorter(earlier).prepare()
    assert all(j < i for i in earlier for j in earlier[i])
    for cluster in clusters:
        verify(cluster.graph)


@settings(max_examples=150)
@given(graphs() | tangles(), st.data())
def test_every_split_and_every_executor_gives_the_reference_result(graph, data):
    backends, inputs = random_backends(graph, data), inputs_for(graph)
    expected = run(graph, inputs)
    for executor in EXECUTORS:
        for found, wanted in zip(run(graph, inputs, backends, executor), expected, strict=True):
            np.testing.assert_allclose(found, wanted, rtol=1e-5, atol=1e-5, strict=True)


def test_a_path_through_another_backend_splits_a_cluster_once():
    source = model("t = Exp(x); y = Abs(Sin(t)) + Sin(-1.0 * t) + t", x="float32[2]")
    clusters = cut(import_model(source).graph, *without("Sin"))
    assert shown(clusters) == ["fast: Exp Mul", "slow: Sin Sin", "fast: Abs Add Add"]


def test_branches_that_start_on_different_backends_share_clusters():
    source = model("y = Exp(Sin(Exp(x))) + Exp(Sin(x))", x="float32[2]")
    assert len(cut(import_model(source).graph, *without("Sin"))) == 3


def test_what_grows_is_made_in_the_cluster_that_reads_it():
    source = model("y = Sin(Exp(x)) + Expand(Abs(m), [64, 8])", x="float32[64, 8]", m="float32[8]")
    clusters = cut(import_model(source).graph, *without("Sin"))
    assert shown(clusters) == ["fast: Exp", "slow: Sin", "fast: Abs Expand Add"]


def test_a_shape_is_computed_before_the_cluster_that_needs_it():
    source = model("y = Exp(Reshape(x, Abs(s))); y2 = Sin(x)", x="float32[6]", s="int64[2]")
    graph = import_model(source).graph
    plan = schedule(graph, cut(graph, Fake("only")))
    kinds = [task.work.backend and task.work.backend.name for task in plan.tasks]
    assert kinds == ["only", None, "only"]
    assert "Reshape" in shown([plan.tasks[2].work])[0]
    assert 1 in plan.tasks[2].after


def test_a_node_that_nobody_takes_is_named():
    graph = import_model(model("y = Exp(x)", x="float32[2]")).graph
    with pytest.raises(UnsupportedError, match=r"'y' \(Exp\): idle: not to its taste"):
        cut(graph, Fake("idle", lambda node: False))


@pytest.mark.parametrize(("size", "clusters"), [(8, 1), (1 << 20, 3)])
def test_a_sliver_goes_to_its_neighbour(size, clusters):
    graph = import_model(model("y = Sin(Exp(Sin(x)))", x=f"float32[{size}]")).graph
    policy = Policy(without("Sin"))
    placements = policy.place(graph)
    placements |= without_slivers(partition(graph, placements), policy)
    assert len(partition(graph, placements)) == clusters


def test_no_sliver_goes_to_a_backend_that_was_not_named():
    graph = import_model(model("y = Sin(Exp(Sin(x)))", x="float32[8]")).graph
    policy = Policy(without("Sin")[:1], ReferenceBackend(Options()))
    assert not without_slivers(partition(graph, policy.place(graph)), policy)


@pytest.mark.parametrize(
    ("first", "second", "transfers"),
    [
        (HOST, HOST, []),
        (HOST, CHANNELS_LAST, ["host>last"] * 2 + ["last>host"] * 2),
        (CHANNELS_LAST, CHANNELS_LAST, ["host>last", "last>host"]),
    ],
)
def test_a_tensor_moves_once_for_each_device_that_reads_it(first, second, transfers):
    text = "t = Exp(x); y = Sin(Abs(Sin(t))) + t"
    graph = import_model(model(text, x="float32[1, 3, 2, 2]")).graph
    fast = Fake("fast", lambda node: node.op.name != "Sin", first)
    backends = fast, Fake("slow", device=second)
    moves = [
        t.work for t in schedule(graph, cut(graph, *backends)).tasks if isinstance(t.work, Transfer)
    ]
    assert sorted(">".join(end.name[-4:] for end in move) for move in moves) == transfers
    x = noise(1, 3, 2, 2)
    assert_agree(run(graph, [x], backends), [np.sin(abs(np.sin(np.exp(x)))) + np.exp(x)])


def test_two_clusters_on_one_device_share_an_upload():
    graph = import_model(model("y = Exp(Sin(Exp(x))) + x", x="float32[65536]")).graph
    remote = Remote()
    run(graph, [noise(65536)], [Fake("far", lambda n: n.op.name != "Sin", remote), Fake("near")])
    assert remote.moves == ["up", "down", "up", "down"]


@pytest.mark.parametrize(
    ("text", "groups"),
    [
        ("a = x @ W; b = x @ V; y = a + b", [["a"], ["b"], ["y"]]),
        ("t = x @ W; a = t @ W; b = t @ V; y = a + b", [["a"], ["b"], ["t", "y"]]),
        ("y = x @ W; y2 = x @ V", [["y"], ["y2"]]),
        ("t = x @ W; a = t @ V; y = a + t", [["a", "t", "y"]]),
        ("a = x @ W; b = ReduceSum(x); y = a + b", [["a", "b", "y"]]),
    ],
)
def test_strands_are_the_large_independent_branches(text, groups):
    weights = {"W": noise(512, 512), "V": noise(512, 512, seed=1)}
    found = strands(import_model(model(text, x="float32[64, 512]", **weights)).graph)
    names = [{n.sources[0].name for n in found if found[n] == i} for i in set(found.values())]
    assert sorted(map(sorted, names)) == groups


def ladder(length):
    """Each rung also reads a value from the very start, and every third is on another backend."""
    x = Value(TensorType(F32, (4,)), name="x")
    early = [Node(ops.Exp(), (x,), [x.type], ()).output for _ in range(length // 4)]
    for i, value in enumerate(early + early[::-1]):
        x = Node(ops.Max() if i % 3 else ops.Add(), (x if i else value, value), [x.type], ()).output
    return Graph((early[0].node.inputs[0],), (x,))


def test_the_work_grows_about_linearly():
    def calls(length):
        graph, policy, count = ladder(length), Policy(without("Add")), 0

        def tally(*_):
            nonlocal count
            count += 1
            return tally

        sys.settrace(tally)
        try:
            strands(graph)
            clusters = partition(graph, policy.place(graph))
            without_slivers(clusters, policy)
            schedule(graph, clusters)
        finally:
            sys.settrace(None)
        return count

    assert calls(4000) < 9 * calls(500)
