"""The partitioner, on random graphs with random support."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from plait import UnsupportedError
from plait.backends.reference import ReferenceBackend
from plait.formats.onnx import import_model
from plait.ir import verify
from plait.options import Options
from plait.plan.partition import partition, place
from tests.graphs import graphs, inputs_for, run
from tests.models import model


class Picky(ReferenceBackend):
    def __init__(self, name, takes):
        self.name, self.takes = name, takes

    def supports(self, node):
        return self.takes(node) or "not to its taste"


@given(graphs(), st.data())
def test_clusters_run_in_order_and_give_the_same_result(graph, data):
    homes = {node: data.draw(st.sampled_from("abc")) for node in graph.nodes}
    backends = [Picky(name, lambda node, name=name: homes[node] <= name) for name in "abc"]
    clusters = partition(graph, place(graph, backends))
    ready = set(graph.inputs)
    for cluster in clusters:
        verify(cluster.graph)
        assert ready.issuperset(cluster.reads)
        assert {homes[value.node] for value in cluster.writes} == {cluster.backend.name}
        ready.update(cluster.writes)
    assert sum(len(cluster.graph.nodes) for cluster in clusters) == len(graph.nodes)
    inputs = inputs_for(graph)
    for found, expected in zip(run(graph, inputs, backends), run(graph, inputs), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-5, strict=True)


def test_a_path_through_another_backend_splits_a_cluster_once():
    graph = import_model(
        model("t = Exp(x); y = Abs(Sin(t)) + Sin(-1.0 * t) + t", x="float32[2]")
    ).graph
    backends = [Picky("fast", lambda node: node.op.name != "Sin"), ReferenceBackend(Options())]
    clusters = partition(graph, place(graph, backends))
    assert [cluster.backend.name for cluster in clusters] == ["fast", "reference", "fast"]


def test_a_node_that_nobody_takes_is_named():
    graph = import_model(model("y = Exp(x)", x="float32[2]")).graph
    with pytest.raises(UnsupportedError, match=r"'y' \(Exp\): idle: not to its taste"):
        place(graph, [Picky("idle", lambda node: False)])
