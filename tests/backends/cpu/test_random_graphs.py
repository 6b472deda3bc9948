"""Whole graphs, where fusion, layouts and the reuse of memory meet."""

import numpy as np
from hypothesis import given, settings

from plait import passes
from plait.backends.cpu import CpuBackend
from plait.support.options import Options
from tests.graphs import SIZES, graphs, inputs_for, run


@settings(max_examples=150)
@given(graphs())
def test_agrees_with_the_unoptimised_reference(graph):
    optimised = passes.with_composites(passes.simplified(graph))
    for size in SIZES:
        inputs = inputs_for(graph, size)
        found = run(optimised, inputs, [CpuBackend(Options(threads=2))])
        for result, wanted in zip(found, run(graph, inputs), strict=True):
            np.testing.assert_allclose(result, wanted, rtol=1e-4, atol=1e-4, strict=True)
