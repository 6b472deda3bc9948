"""All the rules together, on random graphs, against the graphs as they were."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from plait import passes
from plait.ir import show, verify
from tests.graphs import SIZES, graphs, inputs_for, run
from tests.passes.harness import optimise, optimised


@settings(max_examples=300)
@given(graphs(exact=True), st.sampled_from(SIZES))
def test_simplifying_changes_no_bit(graph, size):
    simple, inputs = passes.simplified(graph), inputs_for(graph, size)
    verify(simple)
    for found, expected in zip(run(simple, inputs), run(graph, inputs), strict=True):
        assert (found.shape, found.tobytes()) == (expected.shape, expected.tobytes())
    assert show(passes.simplified(simple)) == show(simple)


@settings(max_examples=300)
@given(graphs(), st.sampled_from(SIZES))
def test_rewriting_keeps_the_results(graph, size):
    inputs, before = inputs_for(graph, size), show(graph)
    for found, expected in zip(run(optimise(graph), inputs), run(graph, inputs), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4, strict=True)
    assert show(graph) == before


def test_a_rewritten_node_keeps_the_names_of_its_sources():
    text = "a = x / 1.4142135; b = Erf(a); c = b + 1.0; d = x * c; y = d * 0.5"
    (node,) = optimised(text, x="float32[n]").nodes
    assert {source.name for source in node.sources} == set("abcdy")
