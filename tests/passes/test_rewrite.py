"""All the rules together, on random graphs, against the graphs as they were."""

from types import NoneType

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import plait
from plait import ops, passes
from plait.ir import show, verify
from plait.passes.patterns import const, op, var
from tests.graphs import SIZES, graphs, inputs_for, run
from tests.passes.harness import optimise, optimised
from tests.support.test_limits import parse


def test_a_pattern_is_tried_only_on_operands_of_the_right_kinds():
    pattern = op(ops.Exp, var("x")) * const("scale")
    assert pattern.admits(ops.Mul, (ops.Exp, NoneType))
    assert pattern.admits(ops.Mul, (NoneType, ops.Exp))
    assert not pattern.admits(ops.Mul, (ops.Exp, ops.Exp))
    assert not pattern.admits(ops.Mul, (ops.Log, NoneType))
    assert not pattern.admits(ops.Add, (ops.Exp, NoneType))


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


@pytest.mark.parametrize("table", ["x", "w"])
def test_a_fault_that_a_rule_finds_in_a_branch_waits_until_it_is_taken(table):
    source = parse(f"""(bool c, float[99] x) => (float[] y) <int64 i = {{99}}, int64[1] n = {{99}}>
        {{ w = ConstantOfShape(n)  y = If(c) <else_branch = b () => (float[] v) {{ v = Neg(x) }},
        then_branch = a () => (float[] u) {{ u = Gather({table}, i) }}> }}""")
    loaded = plait.load(source, backends=["reference"])
    assert loaded(False, np.ones(99)).sum() == -99
    with pytest.raises(plait.InputError, match="index 99 is out of range"):
        loaded(True, np.ones(99))
