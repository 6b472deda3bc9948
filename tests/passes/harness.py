"""Runs the passes on a model, holding each to the verifier and to the untouched graph."""

from plait import passes
from plait.frontends.onnx import import_model
from plait.ir import show, verify
from tests.graphs import inputs_for, run
from tests.models import assert_agree, model


def optimise(graph):
    for step in (passes.simplified, passes.with_composites, passes.with_norms_absorbed):
        graph = step(graph)
        verify(graph)
    return graph


def optimised(text, **tensors):
    before = import_model(model(text, **tensors)).graph
    after = optimise(before)
    inputs = inputs_for(before)
    assert_agree(run(after, inputs), run(before, inputs))
    return after


def body(text, **tensors):
    """The printed lines of the optimised graph, without its heading."""
    return [line.strip() for line in show(optimised(text, **tensors)).splitlines()[1:]]


def op_names(text, **tensors):
    return [node.op.name for node in optimised(text, **tensors).nodes]
