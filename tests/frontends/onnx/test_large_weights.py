"""Large weights are read from an ONNX file directly, with the meaning that protobuf gives them."""

import numpy as np
import onnx
import pytest

import plait
from plait.frontends.onnx import files
from plait.frontends.onnx.large_weights import read_without_weights
from tests.models import assert_agree, model, noise

W, B, X = noise(301, 257), noise(257), noise(3, 301)


@pytest.fixture
def path(tmp_path):
    onnx.save(model("y = x @ W + B", x="float32[n,301]", W=W, B=B), tmp_path / "m.onnx")
    return tmp_path / "m.onnx"


def test_only_large_weights_are_left_in_the_file(path):
    light, whole = read_without_weights(path), onnx.load(path)
    assert light.ByteSize() < 2 * B.nbytes
    for ours, theirs in zip(light.graph.initializer, whole.graph.initializer, strict=True):
        np.testing.assert_array_equal(*(files.read_tensor(t, path.parent) for t in (ours, theirs)))
    for each in (light, whole):
        each.graph.ClearField("initializer")
    assert light == whole


def test_a_link_from_another_folder_is_read_whole(path):
    (link := path.parent / "other/link.onnx").parent.mkdir()
    link.symlink_to(path)
    assert_agree([plait.load(link)(X)], [X @ W + B])


def test_a_graph_in_two_fields_is_merged(path):
    whole = onnx.load(path)
    rest = onnx.ModelProto(graph=onnx.GraphProto(initializer=whole.graph.initializer))
    whole.graph.ClearField("initializer")
    path.write_bytes(whole.SerializeToString() + rest.SerializeToString())
    assert_agree([plait.load(path)(X)], [X @ W + B])


@pytest.mark.parametrize("rows", [300, 302])
def test_a_weight_of_the_wrong_size_is_damaged(path, rows):
    whole = onnx.load(path)
    next(t for t in whole.graph.initializer if t.name == "W").dims[0] = rows
    onnx.save(whole, path)
    with pytest.raises(plait.ModelError, match="'W' is damaged"):
        plait.load(path)


@pytest.mark.parametrize("size", [0, 1, 3, 200, 100_000, -1])
def test_a_truncated_file_is_reported(path, size):
    path.write_bytes(path.read_bytes()[:size])
    with pytest.raises(plait.ModelError, match="truncated"):
        plait.load(path)
