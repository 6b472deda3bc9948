"""The whole flow on random graphs, against the graphs run as they are."""

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings

from plait.compiler.pipeline import compile_module
from plait.ir import Module
from plait.support.options import Options
from tests.graphs import SIZES, graphs, inputs_for, run


@pytest.mark.filterwarnings("ignore:these nodes run on")
@settings(max_examples=60, suppress_health_check=list(HealthCheck))
@given(graph=graphs() | graphs(exact=True))
def test_a_compiled_graph_keeps_its_results(backend, graph):
    names = tuple(f"y{i}" for i in range(len(graph.outputs)))
    program = compile_module(
        Module(graph, names), Options((backend,), strict=False, threads=2)
    ).program
    for size in SIZES:
        inputs = inputs_for(graph, size)
        feeds = {spec.name: x for spec, x in zip(program.interface.inputs, inputs, strict=True)}
        for found, expected in zip(program.run(feeds), run(graph, inputs), strict=True):
            np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4, strict=True)
