"""Kokoro, from the hub. Its voices are not there, so a made-up one speaks.

It magnifies rounding: in the phases of silent bins, and wherever it quantises. So ONNX Runtime goes
on from Plait's tensors at those points, and each stretch between them is compared.
"""

import numpy as np
import onnx
import pytest
import torch

import plait
from benchmarks import zoo
from plait.tools.bench.agreement import relative_error
from tests.models import noise, run_onnxruntime

FEEDS = {
    "input_ids": np.array([[0, 50, 83, 54, 156, 57, 135, 0]]),
    "style": 0.1 * noise(1, 256),
    "speed": np.ones(1, np.float32),
}
GENERATOR = "/decoder/decoder/generator"
SIGNAL, PHASE = f"{GENERATOR}/Reshape_3_output_0", f"{GENERATOR}/Where_1_output_0"


def assert_has_pytorchs_phase(signal, phase):
    signal, window = torch.tensor(signal).flatten(), torch.hann_window(20)
    spectrum = torch.stft(signal, 20, 5, window=window, center=False, return_complex=True)
    is_clear, expected = spectrum[[0, -1]].abs().numpy() > 1e-5, spectrum[[0, -1]].angle().numpy()
    assert (expected[is_clear] > 3).sum() > 100
    np.testing.assert_allclose(phase[0, [0, -1]][is_clear], expected[is_clear], atol=1e-6)


@pytest.mark.long
@pytest.mark.parametrize("name", ["kokoro", "kokoro-int8"])
def test_it_speaks_with_the_phases_that_it_was_trained_on(name):
    source = onnx.load(zoo.model_path(name))
    graph = source.graph
    nodes = [n for n in graph.node if n.op_type.startswith("DynamicQuantize") or PHASE in n.output]
    points = [node.output[0] for node in nodes]
    graph.output.extend(onnx.ValueInfoProto(name=each) for each in (SIGNAL, *points))
    found = plait.load(source, strict=True, cache_dir=False).run(FEEDS)
    assert_has_pytorchs_phase(found[SIGNAL], found[PHASE])

    for node, info in zip(nodes, graph.output[2:], strict=True):
        graph.initializer.append(onnx.numpy_helper.from_array(found[info.name], info.name))
        node.output[0] = info.name = f"{info.name} of its own"
    pairs = zip(found.items(), run_onnxruntime(source, FEEDS), strict=True)
    errors = {key: relative_error(y.astype("f4"), z.astype("f4")) for (key, y), z in pairs}
    del errors[PHASE]
    assert max(errors.values()) < 1e-2
